"""Dreamer's hyperparameters."""

from typing import ClassVar

from agents_tk.core.rules import RECOMPILE, same_as, setting
from agents_tk.settings.on_policy import PolicyGradientSettings
from agents_tk.settings.replay import OffPolicySettings
from agents_tk.settings.shared import Coefficient


class DreamerSettings(OffPolicySettings):
    """The default sizes are for a CPU, and far smaller than the paper's."""

    # These are no choices here: the memory is the world model's, which learns single steps.
    recurrent: ClassVar[str] = "gru"  # type: ignore[misc]
    n_step: ClassVar[int] = 1  # type: ignore[misc]
    burn_in: ClassVar[int] = 0  # type: ignore[misc]
    standardize_pixels: ClassVar[bool] = False  # type: ignore[misc]
    hindsight: ClassVar[bool] = False  # type: ignore[misc]

    hidden_units: tuple[int, ...] = (64, 64)
    activation: str = "silu"
    recurrent_units: int = 128
    max_gradient_norm: Coefficient = 100.0
    batch_size: int = 32
    replay_capacity: int = 100_000
    updates_per_step: float = 0.25
    target_update_rate: Coefficient = 0.02
    sequence_length: int = 16
    entropy_coefficient: Coefficient = same_as(PolicyGradientSettings, "entropy_coefficient", 3e-4)
    frame_stack: int = setting(
        1, "It must stay 1, since the world model remembers earlier observations.", at_least=1
    )
    recurrent_blocks: int = setting(
        4,
        "How many blocks the world model's GRU is split into. More blocks mean fewer weights. It "
        "must divide `recurrent_units`.",
        at_least=1,
    )
    latents: int = setting(
        16, "How many categorical variables make up the world model's latent state.", at_least=1
    )
    latent_classes: int = setting(8, "How many classes each of the `latents` has.", at_least=2)
    free_nats: Coefficient = setting(
        1.0,
        "The KL divergence between the world model's posterior and its prior is not penalised "
        "below this value. Lower values make the model's predictions sharper.",
        at_least=0,
    )
    representation_coefficient: Coefficient = setting(
        0.1,
        "The weight of the KL loss that pulls the posterior towards the prior, which makes latent "
        "states easier to predict. The opposite pull has a weight of 1.",
        at_least=0,
    )
    reconstruction_coefficient: Coefficient = setting(
        1.0,
        "The weight of the loss on the observations that the world model reconstructs. Higher "
        "values make the latent state keep more detail.",
        at_least=0,
    )
    imagined_rollouts: int = setting(
        256,
        "How many rollouts the world model imagines in each update, to train the actor and the "
        "critic.",
        change=RECOMPILE,
        at_least=2,
    )
    imagined_steps: int = setting(
        15,
        "The length of each imagined rollout, also known as the imagination horizon.",
        change=RECOMPILE,
        at_least=1,
    )
    return_lambda: Coefficient = setting(
        0.95,
        "The lambda of the returns of imagined rollouts. Values nearer 0 rely on the critic, and "
        "values nearer 1 on the rewards that the world model predicts.",
        at_least=0,
        at_most=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frame_stack > 1:
            raise ValueError(
                f"`frame_stack` is {self.frame_stack}, but Dreamer's world model remembers earlier "
                "observations by itself. Leave `frame_stack` out."
            )
        if self.recurrent_units % self.recurrent_blocks:
            raise ValueError(
                f"`recurrent_units` is {self.recurrent_units}. Make it a multiple of "
                f"`recurrent_blocks`, which is {self.recurrent_blocks}."
            )
