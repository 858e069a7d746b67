"""The hyperparameters that every agent has."""

from typing import Any, ClassVar, NamedTuple

from agents_tk.core.rules import RECOMPILE, BaseSettings, setting

# A number or a schedule, and for some None.
Coefficient = Any


class Task(NamedTuple):
    """What the settings that are left at "auto" follow."""

    has_images: bool
    continuous_size: int  # How many of the action's elements are continuous.
    steps: int = 0  # Of the first `fit`, or 0 while there has been none.


class AgentSettings(BaseSettings):
    """The hyperparameters that every agent has."""

    # Which actions the agent can serve: "any", "discrete", "bounded" or those of a "game".
    actions: ClassVar[str] = "any"
    # Other defaults, for an agent that is made from a dataset.
    for_logs: ClassVar[dict[str, Any]] = {}

    discount: Coefficient = setting(
        0.99, "Weight of a reward one step later.", at_least=0, at_most=1
    )
    learning_rate: Coefficient = setting(
        1e-3, "Step size of the default Adam optimizer.", at_least=0
    )
    anneal_learning_rate: bool = setting(
        True,
        "Lower the rate linearly to 0 over each `fit`, unless it has a schedule.",
        change=RECOMPILE,
    )
    rollout_length: int | None = setting(
        None,
        "Steps of each env in an iteration. None: the agent chooses, by the number of envs.",
        int,
        RECOMPILE,
        at_least=1,
    )
    hidden_units: tuple[int, ...] = setting(
        (64, 64), "Layer sizes of each of the agent's own networks.", at_least=1
    )
    activation: str = setting(
        "tanh", "Activation of those layers.", choices=("tanh", "relu", "elu", "gelu", "silu")
    )
    recurrent: str | None = setting(
        None, "Gives the policy a memory of this kind.", str, choices=("gru", "lstm")
    )
    recurrent_units: int = setting(64, "Size of that memory.", at_least=1)
    frame_stack: int = setting(
        1, "How many of the latest observations the policy sees.", at_least=1, at_most=256
    )
    normalize_observations: bool = setting(
        True, "Standardise observations by running statistics, which are exported."
    )
    standardize_pixels: bool = setting(
        False, "Standardise each pixel too, so that what moves stands out from a still background."
    )
    image_layout: str = setting(
        "auto",
        "Which axis of an image holds its channels. auto: the smaller end.",
        choices=("auto", "channels_first", "channels_last"),
    )
    max_gradient_norm: Coefficient = setting(
        0.5, "Clips the global norm of each gradient.", above=0, optional=True
    )
    reward_clip: Coefficient = setting(
        None, "Learn from rewards clipped to this size. Logs stay raw.", float, above=0
    )
    anchor_steps: int = setting(
        40_000,
        "Env steps after cloning or distilling in which a fading pull keeps what was learnt.",
        change=RECOMPILE,
        at_least=0,
    )
    intrinsic_reward: str | None = setting(
        None,
        "Also learn from a bonus for exploring, of this kind. It is logged apart.",
        str,
        choices=("counts", "entropy_reduction"),
    )
    intrinsic_coefficient: Coefficient = setting(0.1, "Weight of that bonus.", at_least=0)
    hash_bits: int = setting(
        16, "Random planes that cut floats and images into states for it.", at_least=1, at_most=256
    )

    def for_task(self, task: Task) -> dict[str, Any]:
        """Returns a value for each setting that may be "auto"."""
        return {}
