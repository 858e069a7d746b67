"""Rejax, on Gymnax's and Brax's envs, with its evaluation off.

Its replay agents have no rollouts: they spread the same updates over an iteration's steps.
"""

import jax
import numpy as np
import rejax
import works


def start(work, seed):
    settings = {"learning_rate": work.learning_rate, "gamma": work.discount}
    if work.agent in ("PPO", "PQN"):
        settings |= {"num_steps": work.rollout, "num_epochs": work.epochs}
        settings |= {"num_minibatches": work.minibatches}
    else:
        settings |= {
            "num_epochs": work.updates // work.rollout,
            "batch_size": work.batch,
            "buffer_size": work.capacity,
            "fill_buffer": works.WARMUP_STEPS,
        }
    settings |= {
        "PPO": {
            "agent_kwargs": {"activation": "tanh", "hidden_layer_sizes": work.units},
            "gae_lambda": work.gae_lambda,
            "ent_coef": 0.0,
            "max_grad_norm": 0.5,
        },
        # These two have layers of (64, 64), whatever they are told.
        "PQN": {"eps_start": works.EPSILON},
        "DQN": {
            "agent_kwargs": {"activation": "relu"},
            "eps_start": works.EPSILON,
            "ddqn": False,
            "polyak": 0.0,
            "target_update_freq": works.TARGET_PERIOD * work.steps // work.updates,
        },
        "SAC": {"hidden_layer_sizes": work.units, "polyak": 0.995},
    }[work.agent]
    env = work.env.removeprefix("gymnax/")
    algorithm = getattr(rejax, work.agent).create(env=env, num_envs=work.num_envs, **settings)
    per_iteration = work.steps if work.agent in ("PPO", "PQN") else work.num_envs

    traces = []

    # The loop of `algorithm.train`, whose own length is compiled in. This one is an argument.
    @jax.jit
    def iterate(state, count):
        traces.append(None)
        return jax.lax.fori_loop(0, count, lambda _, state: algorithm.train_iteration(state), state)

    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(seed))
    # Weak types would turn strong in the first call, and the second would compile again.
    state = jax.tree.map(lambda x: x.astype(x.dtype), state)

    def train(steps):
        nonlocal state
        state = jax.block_until_ready(iterate(state, steps // per_iteration))
        if len(traces) != 1:
            raise RuntimeError("Rejax has compiled its program again.")

    @jax.jit
    def logits(parameters, observations):
        return algorithm.actor.apply(parameters, observations, method="_action_dist").logits

    return train, lambda observations: np.argmax(logits(state.actor_ts.params, observations), 1)
