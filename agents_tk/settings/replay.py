"""The hyperparameters of the agents that learn from replay, and of PQN, which shares DQN's."""

import dataclasses

from agents_tk.core.rules import HOT, RECOMPILE, same_as, setting
from agents_tk.settings.on_policy import ActorCriticSettings, OnPolicySettings
from agents_tk.settings.shared import Coefficient, Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplaySettings(Settings):
    """The hyperparameters of agents that learn from a replay buffer."""

    hidden_units: tuple[int, ...] = same_as(Settings, "hidden_units", (256, 256))
    activation: str = same_as(Settings, "activation", "relu")
    max_gradient_norm: Coefficient = same_as(Settings, "max_gradient_norm", None)
    normalize_rewards: bool = same_as(ActorCriticSettings, "normalize_rewards")
    anchor_steps: int = same_as(Settings, "anchor_steps", 20_000)
    batch_size: int = setting(256, "Steps, or sequences, in an update.", int, RECOMPILE, at_least=1)
    replay_capacity: int = setting(
        1_000_000, "Steps that the replay buffer holds, over all envs.", int, at_least=1
    )
    warmup_steps: int = setting(
        1000, "Steps of random actions, before the first update.", int, RECOMPILE, at_least=0
    )
    updates_per_step: float = setting(
        1.0, "Updates for each env step, whatever the number of envs.", float, RECOMPILE, above=0
    )
    n_step: int = setting(
        1,
        "Most rewards that a target sums before it bootstraps.",
        int,
        RECOMPILE,
        at_least=1,
        at_most=256,
    )
    prioritized: bool = setting(False, "Replay steps with large errors more often.", bool)
    priority_exponent: float = setting(
        0.6, "How much priorities count, from not at all to fully.", float, at_least=0, at_most=1
    )
    importance_exponent: float = setting(
        0.5, "How much of their bias is weighted away.", float, at_least=0, at_most=1
    )
    target_update_period: int = setting(
        1, "Updates between two moves of the target networks.", int, RECOMPILE, at_least=1
    )
    target_update_rate: Coefficient = setting(
        0.005, "How far each move goes. 1 is a hard copy.", float, HOT, above=0, at_most=1
    )
    sequence_length: int = same_as(OnPolicySettings, "sequence_length", 8)
    burn_in: int = setting(
        4,
        "Steps replayed before a sequence, to refresh its stored memory.",
        int,
        RECOMPILE,
        at_least=0,
    )
    pixel_storage: str = setting(
        "auto",
        "Where replay keeps images. host: each frame once. auto: host from 4096 values an image.",
        str,
        choices=("auto", "host", "device"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_steps > self.replay_capacity:
            raise ValueError(
                f"`warmup_steps` is {self.warmup_steps}, but `replay_capacity` is only "
                f"{self.replay_capacity}, so no update would ever run. Change either."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNSettings(ReplaySettings):
    """DQN's hyperparameters."""

    actions = "discrete"
    hidden_units: tuple[int, ...] = same_as(Settings, "hidden_units", (128, 128))
    max_gradient_norm: Coefficient = same_as(Settings, "max_gradient_norm", 10.0)
    batch_size: int = same_as(ReplaySettings, "batch_size", 128)
    replay_capacity: int = same_as(ReplaySettings, "replay_capacity", 100_000)
    updates_per_step: float = same_as(ReplaySettings, "updates_per_step", 0.25)
    n_step: int = same_as(ReplaySettings, "n_step", 3)
    target_update_period: int = same_as(ReplaySettings, "target_update_period", 100)
    target_update_rate: Coefficient = same_as(ReplaySettings, "target_update_rate", 1.0)
    double: bool = setting(True, "Choose the next action with the online network.", bool, RECOMPILE)
    dueling: bool = setting(False, "Learn a state's value apart from each action's edge.", bool)
    quantiles: int = setting(
        1, "Quantiles of the return to learn. 1: just its value.", int, at_least=1, at_most=1024
    )
    epsilon: Coefficient = setting(
        None,
        "Share of random actions. None: it falls as the next three say.",
        float,
        HOT,
        has_fallback=True,
        at_least=0,
        at_most=1,
    )
    initial_epsilon: float = setting(
        1.0, "Share of random actions at first.", float, RECOMPILE, at_least=0, at_most=1
    )
    final_epsilon: float = setting(
        0.05, "Share of random actions in the end.", float, RECOMPILE, at_least=0, at_most=1
    )
    epsilon_decay_steps: int = setting(
        20_000, "Env steps over which that share falls, linearly.", int, RECOMPILE, at_least=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PQNSettings(OnPolicySettings):
    """PQN's hyperparameters."""

    actions = "discrete"
    hidden_units: tuple[int, ...] = same_as(Settings, "hidden_units", (128, 128))
    activation: str = same_as(Settings, "activation", "relu")
    max_gradient_norm: Coefficient = same_as(Settings, "max_gradient_norm", 10.0)
    update_epochs: int = same_as(OnPolicySettings, "update_epochs", 4)
    normalize_rewards: bool = same_as(ActorCriticSettings, "normalize_rewards")
    q_lambda: Coefficient = setting(
        0.9, "Trades bias (0) against variance (1) in targets.", float, HOT, at_least=0, at_most=1
    )
    epsilon: Coefficient = same_as(DQNSettings, "epsilon")
    initial_epsilon: float = same_as(DQNSettings, "initial_epsilon")
    final_epsilon: float = same_as(DQNSettings, "final_epsilon")
    epsilon_decay_steps: int = same_as(DQNSettings, "epsilon_decay_steps", 100_000)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoundedSettings(ReplaySettings):
    """The hyperparameters of replay agents with an actor for bounded, continuous actions."""

    actions = "bounded"
    learning_rate: Coefficient = same_as(Settings, "learning_rate", 5e-4)
    noise_correlation: float = setting(
        0.0,
        "Correlation of the exploration noise from one step to the next.",
        float,
        RECOMPILE,
        at_least=0,
        at_most=1,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACSettings(BoundedSettings):
    """SAC's hyperparameters."""

    temperature: float = setting(
        1.0, "Weight of the entropy, at least at first.", float, HOT, above=0, schedule=False
    )
    learn_temperature: bool = setting(True, "Adjust it to keep the target entropy.", bool)
    target_entropy: Coefficient = setting(
        None,
        "That entropy. None: -1 for each element of the action.",
        float,
        HOT,
        has_fallback=True,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Settings(BoundedSettings):
    """TD3's hyperparameters."""

    target_update_period: int = same_as(ReplaySettings, "target_update_period", 2)
    policy_delay: int = setting(
        2, "Critic updates for each one of the actor.", int, RECOMPILE, at_least=1
    )
    exploration_noise: Coefficient = setting(
        0.1, "Spread of the noise on actions, in half ranges.", float, HOT, at_least=0
    )
    target_noise: Coefficient = setting(
        0.2, "Spread of the noise on a target's action, likewise.", float, HOT, at_least=0
    )
    target_noise_clip: Coefficient = setting(
        0.5, "Largest size of that noise.", float, HOT, at_least=0
    )
