"""The hyperparameters of the agents that learn from replay, and of PQN, which shares DQN's."""

from typing import Any, ClassVar

from agents_tk.core.rules import AUTO, REBUILD, RECOMPILE, automatic, same_as, setting
from agents_tk.settings.on_policy import CORRELATED_STEPS, OnPolicySettings, PolicyGradientSettings
from agents_tk.settings.shared import AgentSettings, Coefficient, Task


class OffPolicySettings(AgentSettings):
    """The hyperparameters of agents that learn from a replay buffer."""

    hidden_units: tuple[int, ...] = (256, 256)
    activation: str = "relu"
    max_gradient_norm: Coefficient = None
    normalize_rewards: bool = same_as(PolicyGradientSettings, "normalize_rewards")
    anchor_steps: int = 20_000
    batch_size: int = setting(
        256, "Steps, or sequences, in an update.", change=RECOMPILE, at_least=1
    )
    replay_capacity: int = setting(
        1_000_000, "Steps that the replay buffer holds, over all envs.", at_least=1
    )
    warmup_steps: int = setting(
        1000, "Steps of random actions, before the first update.", change=RECOMPILE, at_least=0
    )
    updates_per_step: float = setting(
        1.0, "Updates for each env step, whatever the number of envs.", change=RECOMPILE, above=0
    )
    n_step: int = setting(
        1,
        "Most rewards that a target sums before it bootstraps.",
        change=RECOMPILE,
        at_least=1,
        at_most=256,
    )
    prioritized: bool = setting(False, "Replay steps with large errors more often.")
    priority_exponent: float = setting(
        0.6,
        "How much priorities count, from not at all to fully.",
        change=REBUILD,
        at_least=0,
        at_most=1,
    )
    importance_exponent: float = setting(
        0.5, "How much of their bias is weighted away.", change=REBUILD, at_least=0, at_most=1
    )
    hindsight: bool = setting(False, "In a goal env, also replay steps with the goals they led to.")
    target_update_period: int = setting(
        1, "Updates between two moves of the target networks.", change=RECOMPILE, at_least=1
    )
    target_update_rate: Coefficient = setting(
        0.005, "How far each move goes. 1 is a hard copy.", above=0, at_most=1
    )
    sequence_length: int = same_as(OnPolicySettings, "sequence_length", 8)
    burn_in: int = setting(
        4,
        "Steps replayed before a sequence, to refresh its stored memory.",
        change=RECOMPILE,
        at_least=0,
    )
    pixel_storage: str = setting(
        "auto",
        "Where replay keeps images. host: each frame once. auto: host from 4096 values a stack.",
        choices=("auto", "host", "device"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_steps != AUTO and self.warmup_steps > self.replay_capacity:
            raise ValueError(
                f"`warmup_steps` is {self.warmup_steps}, but `replay_capacity` is only "
                f"{self.replay_capacity}, so no update would ever run. Change either."
            )
        if self.hindsight and (self.recurrent or self.frame_stack > 1):
            raise ValueError(
                "A memory would still hold the goal that `hindsight` replaces. Leave out "
                f"`{'recurrent' if self.recurrent else 'frame_stack'}`."
            )


class EpsilonGreedySettings(AgentSettings):
    """The hyperparameters of a `QPolicy`. Name it as a first base class, before the agent's own."""

    actions = "discrete"
    epsilon: Coefficient = setting(
        None,
        "Share of random actions, and a bandit's least. None: it falls as the next three say.",
        float,
        has_fallback=True,
        at_least=0,
        at_most=1,
    )
    initial_epsilon: float = setting(
        1.0, "Share of random actions at first.", change=RECOMPILE, at_least=0, at_most=1
    )
    final_epsilon: float = setting(
        0.05, "Share of random actions in the end.", change=RECOMPILE, at_least=0, at_most=1
    )
    epsilon_decay_steps: int = setting(
        20_000, "Env steps over which that share falls, linearly.", change=RECOMPILE, at_least=1
    )


class DQNSettings(EpsilonGreedySettings, OffPolicySettings):
    """DQN's hyperparameters."""

    # A log's later actions are another policy's, so its targets sum fewer rewards.
    for_logs: ClassVar[dict[str, Any]] = {"conservative_coefficient": 1.0, "n_step": 3}
    hidden_units: tuple[int, ...] = (128, 128)
    max_gradient_norm: Coefficient = 10.0
    batch_size: int = 128
    replay_capacity: int = 100_000
    updates_per_step: float = 0.25
    n_step: int = 5
    target_update_period: int = 50
    target_update_rate: Coefficient = 1.0
    final_epsilon: float = 0.02
    epsilon_decay_steps: int = automatic(EpsilonGreedySettings, "epsilon_decay_steps")
    layer_normalization: bool = setting(True, "Put LayerNorm in the Q-network's hidden layers.")
    double: bool = setting(
        True, "Choose the next action with the online network.", change=RECOMPILE
    )
    dueling: bool = setting(False, "Learn a state's value apart from each action's advantage.")
    quantiles: int = setting(
        1, "Quantiles of the return to learn. 1: just its value.", at_least=1, at_most=1024
    )
    conservative_coefficient: Coefficient = setting(
        None,
        "Weight of a term that lowers the values of actions that were not taken.",
        float,
        at_least=0,
    )

    def for_task(self, task: Task) -> dict[str, Any]:
        return {"epsilon_decay_steps": max(task.steps * 3 // 20, 5000) if task.steps else 20_000}


class PQNSettings(EpsilonGreedySettings, OnPolicySettings):
    """PQN's hyperparameters."""

    hidden_units: tuple[int, ...] = (128, 128)
    activation: str = "relu"
    max_gradient_norm: Coefficient = 10.0
    update_epochs: int = 4
    normalize_rewards: bool = same_as(PolicyGradientSettings, "normalize_rewards")
    q_lambda: Coefficient = setting(
        0.9, "Trades bias (0) against variance (1) in targets.", at_least=0, at_most=1
    )
    epsilon_decay_steps: int = 100_000


class TwinCriticSettings(OffPolicySettings):
    """The hyperparameters of replay agents with an actor for bounded, continuous actions."""

    actions = "bounded"
    learning_rate: Coefficient = 5e-4
    warmup_steps: int = automatic(OffPolicySettings, "warmup_steps")
    correlated_steps: int = automatic(PolicyGradientSettings, "correlated_steps")
    noise_correlation: float = setting(
        0.0,
        "Correlation of the exploration noise from one step to the next.",
        change=RECOMPILE,
        at_least=0,
        at_most=1,
    )

    def for_task(self, task: Task) -> dict[str, Any]:
        return {
            # The actor's noise soon narrows, so a far goal is found in the warm-up or never.
            # After one of 10,000 steps, Hopper stays in the habit of falling.
            "warmup_steps": min(max(task.steps // 10, 1000), 5000, self.replay_capacity),
            # With such steps in its replay, HalfCheetah mostly settles on a poor gait.
            "correlated_steps": CORRELATED_STEPS if task.continuous_size <= 2 else 0,
        }


class SACSettings(TwinCriticSettings):
    """SAC's hyperparameters."""

    learning_rate: Coefficient = 1e-3
    batch_size: int = 128
    n_step: int = 3
    target_update_rate: Coefficient = 0.02
    temperature: float = setting(
        0.1, "Weight of the entropy, at least at first.", above=0, schedule=False
    )
    learn_temperature: bool = setting(True, "Adjust it to keep the target entropy.")
    target_entropy: Coefficient = setting(
        None, "That entropy. None: -1 for each element of the action.", float, has_fallback=True
    )


class TD3Settings(TwinCriticSettings):
    """TD3's hyperparameters."""

    target_update_period: int = 2
    policy_delay: int = setting(
        2, "Critic updates for each one of the actor.", change=RECOMPILE, at_least=1
    )
    exploration_noise: Coefficient = setting(
        0.1, "Standard deviation of the noise on actions, whose bounds count as ±1.", at_least=0
    )
    target_noise: Coefficient = setting(
        0.2, "Standard deviation of the noise on a target's action, likewise.", at_least=0
    )
    target_noise_clip: Coefficient = setting(0.5, "Largest size of that noise.", at_least=0)
