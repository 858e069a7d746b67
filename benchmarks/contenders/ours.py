"""agents-tk, through `fit`, with its checks and its normalisation on."""

import functools

import works

import agents_tk as atk


def make_agent(work, seed):
    settings = {
        "hidden_units": work.units,
        "rollout_length": work.rollout,
        "learning_rate": work.learning_rate,
        "discount": work.discount,
    }
    if work.agent in ("PPO", "PQN"):
        settings |= {"update_epochs": work.epochs, "minibatches": work.minibatches}
    else:
        settings |= {
            "batch_size": work.batch,
            "updates_per_step": work.updates / work.steps,
            "replay_capacity": works.REPLAY_CAPACITY,
            "warmup_steps": works.WARMUP_STEPS,
        }
    settings |= {
        "PPO": {"gae_lambda": work.gae_lambda},
        "PQN": {"initial_epsilon": works.EPSILON},
        "DQN": {
            "initial_epsilon": works.EPSILON,
            "target_update_period": works.TARGET_PERIOD,
            "double": False,
            "n_step": 1,
        },
    }.get(work.agent, {})
    env = functools.partial(works.make_env, work) if work.env == works.PIXELS else work.env
    return getattr(atk, work.agent)(env, seed=seed, **settings)


def start(work, seed, compiled):
    agent = make_agent(work, seed)
    env = work.env if compiled else functools.partial(works.make_env, work)

    def train(steps):
        agent.fit(env, steps, epochs=1, num_envs=work.num_envs, verbose=0)
        if agent.train_function.experimental_get_tracing_count() != 1:
            raise RuntimeError("`fit` has traced its program again.")

    return train, lambda observations: agent.act(observations)[0]
