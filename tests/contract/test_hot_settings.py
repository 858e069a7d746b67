"""Each hot setting of each agent reaches a program that was traced before it changed."""

import pytest

from agents_tk.settings import AGENT_SETTINGS
from tests.every_agent import ENVS, KINDS, make
from tests.helpers import rewinder, same_weights

# A setting that is off is not hot, so each limit begins where it cuts nothing, and is then tight.
LIMITS = {
    "max_gradient_norm": (1e6, 1e-4),
    "reward_clip": (1e6, 0.01),
    "clip_range": (1e6, 1e-4),
    "value_clip_range": (1e6, 1e-4),
    "dual_clip": (1e6, 1.0001),
    "target_kl": (1e6, 1e-9),
    "ratio_clip": (1e6, 0.5),
    "target_noise_clip": (1e6, 1e-4),
}
OTHERS = {"learning_rate": 0.0, "free_nats": 1e6, "expectile": 0.9}
SMALL = {
    "learning_rate": 0.02,
    "intrinsic_reward": "counts",
    "upgo_coefficient": 1.0,
    "conservative_coefficient": 1.0,
    "free_nats": 0.0,
    "rollout_length": 8,
    "update_epochs": 3,
    "warmup_steps": 8,
    "batch_size": 8,
    "updates_per_step": 1 / 8,
    "target_update_period": 1,
    "sequence_length": 2,
    "imagined_rollouts": 4,
    "imagined_steps": 2,
    "simulations": 2,
}


# CartPole's rewards are all equal, and so teach a bandit nothing.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "Bandit" not in kind])
@pytest.mark.filterwarnings("ignore:The learning rate is 0")
@pytest.mark.slow
def test_each_changes_what_is_learnt_with_no_new_trace(kind):
    def learnt(**changes):
        rewind().set_parameters(changes)
        agent.fit(ENVS[kind], 96, num_envs=4, epochs=1, verbose=0)
        assert agent.train_function is traced
        return [weight.numpy() for weight in agent.policy.trainable_weights]

    fields = AGENT_SETTINGS[kind.lower()].fields()
    settings = SMALL | {name: loose for name, (loose, _) in LIMITS.items()}
    agent = make(kind, **{name: x for name, x in settings.items() if name in fields})
    agent.compile(jit_compile=False)
    rewind, first = rewinder(agent), [x.numpy() for x in agent.policy.trainable_weights]
    agent.fit(ENVS[kind], 96, num_envs=4, epochs=1, verbose=0)
    traced, unchanged = agent.train_function, [x.numpy() for x in agent.policy.trainable_weights]
    assert same_weights(learnt(), unchanged)

    rows = agent.list_parameters()
    hot = [name for name, row in rows.items() if row["class"] == "hot"]
    assert {"discount", "learning_rate", "intrinsic_coefficient", *LIMITS.keys() & fields} <= {*hot}
    # Going back to None would need a new trace, so the one setting that may be None comes last.
    for name in sorted(hot, key=lambda name: rows[name]["value"] is None):
        value = LIMITS[name][1] if name in LIMITS else OTHERS.get(name, 0.375)
        weights = learnt(**{name: value})
        assert not same_weights(weights, unchanged), name
        assert same_weights(weights, first) == (name == "learning_rate"), name
    assert traced.experimental_get_tracing_count() == 1
