"""The hyperparameters of the agents that learn from each rollout."""

from typing import Any

from agents_tk.core.rules import IMMUTABLE, RECOMPILE, automatic, same_as, setting
from agents_tk.settings.shared import AgentSettings, Coefficient, Task

CORRELATED_STEPS = 10_000


class OnPolicySettings(AgentSettings):
    """The hyperparameters of agents that learn from each rollout and then drop it."""

    update_epochs: int = setting(10, "Passes over each rollout.", change=RECOMPILE, at_least=1)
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
        change=RECOMPILE,
        at_least=1,
    )


class PolicyGradientSettings(OnPolicySettings):
    """The hyperparameters of agents that follow a policy gradient."""

    entropy_coefficient: Coefficient = setting(0.0, "Weight of the entropy bonus.", at_least=0)
    value_coefficient: Coefficient = setting(0.5, "Weight of the value loss.", at_least=0)
    normalize_rewards: bool = setting(
        True,
        "Bring rewards of any size to one that is learnt well. Logs stay raw.",
        change=RECOMPILE,
    )
    initial_log_std: float = setting(
        0.0,
        "Log of the first standard deviation of continuous actions, whose bounds count as ±1.",
        change=IMMUTABLE,
        at_least=-20,
        at_most=5,
    )
    correlated_steps: int = setting(
        CORRELATED_STEPS,
        "The agent's first env steps, in which noise on continuous actions keeps its direction.",
        change=RECOMPILE,
        at_least=0,
    )
    critic_warmup_steps: int = setting(
        0,
        "The agent's first env steps, in which only the critic learns.",
        change=RECOMPILE,
        at_least=0,
    )


class PPOSettings(PolicyGradientSettings):
    """PPO's hyperparameters."""

    discount: Coefficient = 0.995
    update_epochs: int = automatic(OnPolicySettings, "update_epochs")
    entropy_coefficient: Coefficient = automatic(PolicyGradientSettings, "entropy_coefficient")
    gae_lambda: Coefficient = setting(
        0.95, "Trades bias (0) against variance (1) in advantages.", at_least=0, at_most=1
    )
    clip_range: Coefficient = setting(
        0.2, "Clips the probability ratio to 1 ± this in the objective.", above=0
    )
    value_clip_range: Coefficient = setting(
        None, "Clips a value's change in an iteration, in the value loss.", float, above=0
    )
    dual_clip: Coefficient = setting(
        None, "Caps the ratio where the advantage is negative.", float, above=1
    )
    target_kl: Coefficient = setting(
        None, "Ends an iteration's updates once the KL passes 1.5 times this.", float, above=0
    )
    autoregressive: bool = setting(False, "Each part of an action sees those chosen before it.")
    privileged: bool = setting(False, "Only the critic sees the observation's key of this name.")
    reward_parts: bool = setting(
        False, "Learn a value for each element of the observation's key of this name."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward_parts and self.intrinsic_reward:
            raise ValueError("An intrinsic reward is none of the `reward_parts`. Leave either out.")

    def for_task(self, task: Task) -> dict[str, Any]:
        return {
            # With images the passes take most of the time, and only a short run needs many.
            "update_epochs": 4 if task.has_images and task.steps >= 500_000 else 10,
            # A Gaussian's entropy has no ceiling, so a bonus would keep it wide.
            "entropy_coefficient": 0.0 if task.continuous_size else 0.01,
        }


class IMPALASettings(PolicyGradientSettings):
    """IMPALA's hyperparameters."""

    learning_rate: Coefficient = 2e-3
    anneal_learning_rate: bool = False  # Its few updates need the full rate.
    rollout_length: int | None = 32
    update_epochs: int = 1
    minibatches: int | None = 1
    entropy_coefficient: Coefficient = 0.001
    v_trace_lambda: Coefficient = setting(
        0.95, "Trades bias (0) against variance (1) in V-trace.", at_least=0, at_most=1
    )
    ratio_clip: Coefficient = setting(
        1.0, "Caps the weight of a step that an older policy has taken.", above=0
    )
    upgo_coefficient: Coefficient = setting(
        None, "Weight of the upgoing policy update.", float, at_least=0
    )


class AlphaZeroSettings(OnPolicySettings):
    """AlphaZero's hyperparameters."""

    actions = "game"
    discount: Coefficient = 1.0
    hidden_units: tuple[int, ...] = (128, 128)
    activation: str = "relu"
    max_gradient_norm: Coefficient = 10.0
    update_epochs: int = 4
    value_coefficient: Coefficient = same_as(PolicyGradientSettings, "value_coefficient", 1.0)
    simulations: int = setting(
        32,
        "Simulations of the search for each move in training.",
        change=RECOMPILE,
        at_least=2,
        at_most=4096,
    )
    exploration: float = setting(
        1.25, "Weight of the prior in that search.", change=RECOMPILE, above=0
    )
    root_noise: float = setting(
        0.25, "Share of noise in the prior at the root.", change=RECOMPILE, at_least=0, at_most=1
    )
    random_moves: float = setting(
        0.05,
        "Share of moves that are random, to vary the games.",
        change=RECOMPILE,
        at_least=0,
        at_most=1,
    )
    value_lambda: Coefficient = setting(
        0.8, "Learn values from the search (0) or the result (1).", at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent or self.frame_stack > 1:
            name = "recurrent" if self.recurrent else "frame_stack"
            raise ValueError(f"A search sees the whole position, so leave `{name}` out.")
