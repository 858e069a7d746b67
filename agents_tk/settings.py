"""Every hyperparameter, once: its type, default, meaning and range.

Constructors, saved configs and command-line flags all read these classes, so this module must not
import TensorFlow.
"""

import dataclasses
from typing import Any, ClassVar

from agents_tk.rules import HOT, IMMUTABLE, RECOMPILE, BaseSettings, same_as, setting

# A number or a schedule, and for some None.
Coefficient = Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(BaseSettings):
    """The hyperparameters that every agent has."""

    # Which actions the agent can serve: "any", "discrete", "bounded" or those of a "game".
    actions: ClassVar[str] = "any"

    discount: Coefficient = setting(
        0.99, "Weight of a reward one step later.", float, HOT, at_least=0, at_most=1
    )
    learning_rate: Coefficient = setting(
        1e-3, "Step size of the default Adam optimizer.", float, HOT, at_least=0
    )
    rollout_length: int | None = setting(
        None,
        "Steps of each env in an iteration. None: the agent chooses, by the number of envs.",
        int,
        RECOMPILE,
        at_least=1,
    )
    hidden_units: tuple[int, ...] = setting(
        (64, 64), "Layer sizes of each of the agent's own networks.", tuple, at_least=1
    )
    activation: str = setting(
        "tanh", "Activation of those layers.", str, choices=("tanh", "relu", "elu", "gelu", "silu")
    )
    recurrent: str | None = setting(
        None, "Gives the policy a memory of this kind.", str, choices=("gru", "lstm")
    )
    recurrent_units: int = setting(64, "Size of that memory.", int, at_least=1)
    normalize_observations: bool = setting(
        True, "Standardise observations by running statistics, which are exported.", bool
    )
    image_layout: str = setting(
        "auto",
        "Which axis of an image holds its channels. auto: the smaller end.",
        str,
        choices=("auto", "channels_first", "channels_last"),
    )
    max_gradient_norm: Coefficient = setting(
        0.5, "Clips the global norm of each gradient.", float, HOT, above=0, optional=True
    )
    reward_clip: Coefficient = setting(
        None, "Learn from rewards clipped to this size. Logs stay raw.", float, HOT, above=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicySettings(Settings):
    """The hyperparameters of agents that learn from each rollout and then drop it."""

    update_epochs: int = setting(10, "Passes over each rollout.", int, RECOMPILE, at_least=1)
    minibatches: int | None = setting(
        None,
        "Updates in each pass. None: one for every 256 steps, up to 32.",
        int,
        RECOMPILE,
        at_least=1,
    )
    sequence_length: int = setting(
        32,
        "Most steps that a recurrent policy's gradient reaches back.",
        int,
        RECOMPILE,
        at_least=1,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(OnPolicySettings):
    """The hyperparameters of agents that follow a policy gradient."""

    entropy_coefficient: Coefficient = setting(
        0.0, "Weight of the entropy bonus.", float, HOT, at_least=0
    )
    value_coefficient: Coefficient = setting(
        0.5, "Weight of the value loss.", float, HOT, at_least=0
    )
    normalize_rewards: bool = setting(
        True, "Divide rewards by the running size of the return. Logs stay raw.", bool, RECOMPILE
    )
    initial_log_std: float = setting(
        0.0,
        "Log of the first spread of continuous actions, in half ranges.",
        float,
        IMMUTABLE,
        at_least=-20,
        at_most=5,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(ActorCriticSettings):
    """PPO's hyperparameters."""

    gae_lambda: Coefficient = setting(
        0.95,
        "Trades bias (0) against variance (1) in advantages.",
        float,
        HOT,
        at_least=0,
        at_most=1,
    )
    clip_range: Coefficient = setting(
        0.2, "How far the probability ratio may move from 1 with profit.", float, HOT, above=0
    )
    value_clip_range: Coefficient = setting(
        None, "How far a value may move in an iteration with profit.", float, HOT, above=0
    )
    dual_clip: Coefficient = setting(
        None, "Caps the ratio where the advantage is negative.", float, HOT, above=1
    )
    target_kl: Coefficient = setting(
        None, "Ends an iteration's updates once the KL passes 1.5 times this.", float, HOT, above=0
    )
    autoregressive: bool = setting(
        False, "Each part of an action sees those chosen before it.", bool
    )
    privileged: bool = setting(
        False, "Only the critic sees the observation's key of this name.", bool
    )
    reward_parts: bool = setting(
        False, "Learn a value for each element of the observation's key of this name.", bool
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class IMPALASettings(ActorCriticSettings):
    """IMPALA's hyperparameters."""

    learning_rate: Coefficient = same_as(Settings, "learning_rate", 2e-3)
    rollout_length: int | None = same_as(Settings, "rollout_length", 32)
    update_epochs: int = same_as(OnPolicySettings, "update_epochs", 1)
    minibatches: int | None = same_as(OnPolicySettings, "minibatches", 1)
    entropy_coefficient: Coefficient = same_as(ActorCriticSettings, "entropy_coefficient", 0.001)
    v_trace_lambda: Coefficient = setting(
        0.95, "Trades bias (0) against variance (1) in V-trace.", float, HOT, at_least=0, at_most=1
    )
    ratio_clip: Coefficient = setting(
        1.0, "Caps the weight of a step that an older policy has taken.", float, HOT, above=0
    )
    upgo_coefficient: Coefficient = setting(
        None, "Weight of the upgoing policy update.", float, HOT, at_least=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlphaZeroSettings(OnPolicySettings):
    """AlphaZero's hyperparameters."""

    actions = "game"
    discount: Coefficient = same_as(Settings, "discount", 1.0)
    hidden_units: tuple[int, ...] = same_as(Settings, "hidden_units", (128, 128))
    activation: str = same_as(Settings, "activation", "relu")
    max_gradient_norm: Coefficient = same_as(Settings, "max_gradient_norm", 10.0)
    update_epochs: int = same_as(OnPolicySettings, "update_epochs", 4)
    value_coefficient: Coefficient = same_as(ActorCriticSettings, "value_coefficient", 1.0)
    simulations: int = setting(
        32,
        "Simulations of the search for each move in training.",
        int,
        RECOMPILE,
        at_least=2,
        at_most=4096,
    )
    exploration: float = setting(
        1.25, "Weight of the prior in that search.", float, RECOMPILE, above=0
    )
    root_noise: float = setting(
        0.25, "Share of noise in the prior at the root.", float, RECOMPILE, at_least=0, at_most=1
    )
    random_moves: float = setting(
        0.05,
        "Share of moves that are random, to vary the games.",
        float,
        RECOMPILE,
        at_least=0,
        at_most=1,
    )
    value_lambda: Coefficient = setting(
        0.8,
        "Learn values from the search (0) or the result (1).",
        float,
        HOT,
        at_least=0,
        at_most=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent:
            raise ValueError("A search sees the whole position, so leave `recurrent` out.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplaySettings(Settings):
    """The hyperparameters of agents that learn from a replay buffer."""

    hidden_units: tuple[int, ...] = same_as(Settings, "hidden_units", (256, 256))
    activation: str = same_as(Settings, "activation", "relu")
    max_gradient_norm: Coefficient = same_as(Settings, "max_gradient_norm", None)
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


AGENT_SETTINGS: dict[str, type[Settings]] = {
    "ppo": PPOSettings,
    "dqn": DQNSettings,
    "pqn": PQNSettings,
    "sac": SACSettings,
    "td3": TD3Settings,
    "impala": IMPALASettings,
    "alphazero": AlphaZeroSettings,
}
CLASS_NAMES = {key: x.__name__.removesuffix("Settings") for key, x in AGENT_SETTINGS.items()}
