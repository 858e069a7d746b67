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
    recurrent_blocks: int = setting(4, "Blocks that the memory is cut into.", at_least=1)
    latents: int = setting(16, "Categorical variables in a latent state.", at_least=1)
    latent_classes: int = setting(8, "Classes of each.", at_least=2)
    free_nats: Coefficient = setting(
        1.0, "KL between posterior and prior that costs nothing.", at_least=0
    )
    representation_coefficient: Coefficient = setting(
        0.1, "Weight of that KL on the posterior. The prior's is 1.", at_least=0
    )
    reconstruction_coefficient: Coefficient = setting(
        1.0, "Weight of the error of decoded observations.", at_least=0
    )
    imagined_rollouts: int = setting(
        256, "Rollouts that each update imagines.", change=RECOMPILE, at_least=2
    )
    imagined_steps: int = setting(15, "Steps of each.", change=RECOMPILE, at_least=1)
    return_lambda: Coefficient = setting(
        0.95, "Trades bias (0) against variance (1) in their returns.", at_least=0, at_most=1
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
