"""The hyperparameters of the agents that learn from each rollout."""

from typing import Any

from agents_tk.core.rules import IMMUTABLE, RECOMPILE, automatic, same_as, setting
from agents_tk.settings.shared import AgentSettings, Coefficient, Task

CORRELATED_STEPS = 10_000


class OnPolicySettings(AgentSettings):
    """The settings of an `OnPolicy` agent, which learns from each rollout and then discards it.

    For your own algorithm, subclass it and name the subclass as the agent's `Settings`. Declare
    a new setting with `setting`. A plain value gives an inherited setting another default.

    Example:
        >>> class Settings(atk.algorithms.OnPolicySettings):
        ...     update_epochs = 2
        ...     trace_decay = atk.algorithms.setting(0.9, "How fast a trace fades.", at_most=1)
        >>> settings = Settings(trace_decay=0.5)
        >>> settings.update_epochs, settings.trace_decay, settings.discount
        (2, 0.5, 0.99)
    """

    update_epochs: int = setting(
        10,
        "How many passes the agent makes over each rollout. More passes learn more from each env "
        "step, but take longer.",
        change=RECOMPILE,
        at_least=1,
    )
    minibatches: int | None = setting(
        None,
        "How many minibatches each pass over a rollout is split into. Each minibatch gives one "
        "gradient update. With None, there is one for every 256 steps, up to 32.",
        int,
        RECOMPILE,
        at_least=1,
    )
    sequence_length: int = setting(
        32,
        "The length of the sequences that a recurrent policy is trained on. Gradients flow back "
        "through at most this many steps.",
        change=RECOMPILE,
        at_least=1,
    )


class PolicyGradientSettings(OnPolicySettings):
    """The settings of a `PolicyGradient` agent, which trains an actor and a critic on rollouts.

    It adds to `OnPolicySettings`, and you subclass it in the same way.

    Example:
        >>> class Settings(atk.algorithms.PolicyGradientSettings):
        ...     entropy_coefficient = 0.01
        >>> Settings().entropy_coefficient, Settings().value_coefficient
        (0.01, 0.5)
    """

    entropy_coefficient: Coefficient = setting(
        0.0,
        "The weight of the entropy bonus in the loss. Higher values keep the policy more random, "
        "so that it explores for longer.",
        at_least=0,
    )
    value_coefficient: Coefficient = setting(
        0.5, "The weight of the critic's loss, relative to the policy's loss.", at_least=0
    )
    normalize_rewards: bool = setting(
        True,
        "Whether rewards are rescaled by running statistics before the agent learns from them. "
        "Logged returns stay in the env's units.",
        change=RECOMPILE,
    )
    initial_log_std: float = setting(
        0.0,
        "The natural log of the standard deviation that continuous actions start with, on a scale "
        "where the action's bounds are -1 and 1. Lower values start with less noise.",
        change=IMMUTABLE,
        at_least=-20,
        at_most=5,
    )
    correlated_steps: int = setting(
        CORRELATED_STEPS,
        "For this many env steps at the start of training, the exploration noise on continuous "
        "actions is correlated from step to step. That helps in tasks that need momentum.",
        change=RECOMPILE,
        at_least=0,
    )
    critic_warmup_steps: int = setting(
        0,
        "For this many env steps at the start of training, only the critic learns, and the policy "
        "stays as it is.",
        change=RECOMPILE,
        at_least=0,
    )


class PPOSettings(PolicyGradientSettings):
    """PPO's hyperparameters."""

    discount: Coefficient = 0.995
    update_epochs: int = automatic(OnPolicySettings, "update_epochs")
    entropy_coefficient: Coefficient = automatic(PolicyGradientSettings, "entropy_coefficient")
    gae_lambda: Coefficient = setting(
        0.95,
        "The lambda of generalised advantage estimation (GAE). Values nearer 0 rely on the "
        "critic, which adds bias. Values nearer 1 rely on the observed rewards, which adds "
        "variance.",
        at_least=0,
        at_most=1,
    )
    clip_range: Coefficient = setting(
        0.2,
        "PPO's objective clips the ratio of an action's new probability to its old one, at 1 plus "
        "or minus this value. Higher values let the policy change more in each iteration.",
        above=0,
    )
    value_clip_range: Coefficient = setting(
        None,
        "Clips the value loss, so that the critic gains nothing by moving a prediction further "
        "than this in one iteration. It is in units of the scaled rewards. None turns the "
        "clipping off.",
        float,
        above=0,
    )
    dual_clip: Coefficient = setting(
        None,
        "An upper limit on the probability ratio of actions with a negative advantage, so that a "
        "single step cannot dominate an update. None sets no limit.",
        float,
        above=1,
    )
    target_kl: Coefficient = setting(
        None,
        "Skips the rest of an iteration's updates once the approximate KL divergence from the "
        "policy that collected the rollout is above 1.5 times this value. None never skips any.",
        float,
        above=0,
    )
    autoregressive: bool = setting(
        False,
        "Whether the parts of an action are chosen one after another, so that each part can "
        "depend on the parts before it.",
    )
    privileged: bool = setting(
        False,
        "Whether the key `privileged` of a Dict observation is shown only to the critic. Use it "
        "for information that exists in training, but not once the policy is deployed.",
    )
    reward_parts: bool = setting(
        False,
        "Whether the critic learns a separate value for each part of the reward. The env gives "
        "the parts as a vector, under the key `reward_parts` of a Dict observation.",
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
        0.95,
        "The lambda of the V-trace targets. Values nearer 0 rely on the critic, which adds bias. "
        "Values nearer 1 rely on the observed rewards, which adds variance.",
        at_least=0,
        at_most=1,
    )
    ratio_clip: Coefficient = setting(
        1.0,
        "The upper limit on V-trace's importance weights, which correct for steps that an older "
        "policy took. Higher values correct more fully, but add variance.",
        above=0,
    )
    upgo_coefficient: Coefficient = setting(
        None,
        "The weight of the upgoing policy update (UPGO), an extra policy gradient whose returns "
        "follow an episode only while its actions do at least as well as expected. None leaves it "
        "out.",
        float,
        at_least=0,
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
    recurrent: str | None = setting(
        None,
        "It must stay None, since a search sees the whole position.",
        str,
        choices=("gru", "lstm"),
    )
    frame_stack: int = setting(
        1, "It must stay 1, since a search sees the whole position.", at_least=1
    )
    simulations: int = setting(
        32,
        "How many simulations the tree search runs for each move in training. More simulations "
        "find better moves, but take longer.",
        change=RECOMPILE,
        at_least=2,
        at_most=4096,
    )
    exploration: float = setting(
        1.25,
        "The exploration constant of the tree search. Higher values give more weight to the "
        "network's move probabilities and to rarely visited moves, and less to the values found "
        "so far.",
        change=RECOMPILE,
        above=0,
    )
    root_noise: float = setting(
        0.25,
        "The share of Dirichlet noise that is mixed into the move probabilities at the root of "
        "each search in training. Higher values try more unlikely moves.",
        change=RECOMPILE,
        at_least=0,
        at_most=1,
    )
    random_moves: float = setting(
        0.05,
        "The share of moves in training that are played at random, so that the games vary.",
        change=RECOMPILE,
        at_least=0,
        at_most=1,
    )
    value_lambda: Coefficient = setting(
        0.8,
        "What the critic learns to predict: at 0 the values that the search found, and at 1 the "
        "result of the game. Values in between mix the two.",
        at_least=0,
        at_most=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent or self.frame_stack > 1:
            name = "recurrent" if self.recurrent else "frame_stack"
            raise ValueError(f"A search sees the whole position, so leave `{name}` out.")
