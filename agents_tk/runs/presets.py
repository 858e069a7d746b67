"""The options of a run, and tuned values for well-known envs."""

import dataclasses
from typing import Any

from agents_tk.settings import BaseSettings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(BaseSettings):
    """What a run needs besides the agent's hyperparameters."""

    steps: int = setting(200_000, "Env steps to train for.", int, at_least=1)
    seed: int | None = setting(
        None, "Fixes the whole run. None: pick one.", int, at_least=0, at_most=2**63 - 1
    )
    num_envs: int | None = setting(None, "Envs that run side by side. None: 16.", int, at_least=1)
    epochs: int = setting(20, "Most times to log and save.", int, at_least=1)
    anneal_learning_rate: bool = setting(
        False, "Lower the learning rate towards 0, a little each epoch.", bool
    )
    validation_episodes: int = setting(
        0, "Episodes to score the greedy policy on after each epoch.", int, at_least=0
    )


_ANNEALED = {"anneal_learning_rate": True}
# By agent, then by env. `benchmarks/scores.py` measures them.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        "CartPole-v1": {"steps": 100_000, **_ANNEALED},
        "CartPoleNoVelocity-v1": {
            "steps": 300_000,
            "recurrent": "gru",
            "update_epochs": 4,
            **_ANNEALED,
        },
        "Acrobot-v1": {"steps": 1_000_000, "update_epochs": 4, **_ANNEALED},
        "Pendulum-v1": {"steps": 300_000, "discount": 0.95, "initial_log_std": -0.5, **_ANNEALED},
        "LunarLander-v3": {
            "steps": 1_000_000,
            "rollout_length": 256,
            "discount": 0.999,
            "gae_lambda": 0.98,
            "entropy_coefficient": 0.01,
            "update_epochs": 4,
            **_ANNEALED,
        },
        "Taxi-v4": {
            "steps": 1_000_000,
            "entropy_coefficient": 0.01,
            "update_epochs": 4,
            **_ANNEALED,
        },
        "Hopper-v5": {
            "steps": 1_000_000,
            "minibatches": 16,
            "learning_rate": 5e-4,
            "discount": 0.993,
            "initial_log_std": -0.7,
            **_ANNEALED,
        },
    }
}
