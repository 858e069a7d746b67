"""What training prints."""

import math
import sys
from typing import Any, Literal

import keras
from tqdm import tqdm

from agents_tk.types import Logs

Verbosity = Literal["auto", 0, 1, 2]


def resolve_verbosity(verbose: Verbosity) -> int:
    """As in Keras: 0 is silent, 1 draws a bar, 2 prints a line an epoch. Logs want no bar."""
    if verbose == "auto":
        return 1 if sys.stdout.isatty() or "ipykernel" in sys.modules else 2
    if verbose not in (0, 1, 2):
        raise ValueError(f'`verbose` must be "auto", 0, 1 or 2. Received: verbose={verbose!r}')
    return int(verbose)


def announce_twin(name: str | None) -> None:
    """Says that an id was served by its compiled twin, if it was."""
    if name:
        print(f"Using the compiled twin of {name}; pass an env or a function to run Gymnasium's.")


class ProgressBar(keras.callbacks.Callback):
    """Shows env steps, return, speed and the time left, over the whole call of `fit`."""

    def __init__(self, steps_per_epoch: list[int]) -> None:
        super().__init__()
        self._steps_per_epoch = steps_per_epoch
        self._total = sum(steps_per_epoch)
        self._offset = 0
        self._bar: Any = None

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # A restored run may begin at any epoch.
        done = sum(self._steps_per_epoch[:epoch])
        self._offset = int(self.model.env_steps.numpy()) - done
        if self._bar is None and self.params["verbose"] == 1:
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(
                desc="compiling",
                total=self._total,
                initial=done,
                file=sys.stdout,
                bar_format=layout,
                dynamic_ncols=True,
                leave=False,
            )

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if self._bar is not None:
            self._bar.set_description_str(self._status(logs), refresh=False)
            self._bar.update(logs["env_steps"] - self._offset - self._bar.n)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        epochs = str(self.params["epochs"])
        tqdm.write(f"Epoch {epoch + 1:>{len(epochs)}}/{epochs}  {self._status(logs)}", sys.stdout)
        sys.stdout.flush()

    def close(self) -> None:
        """Clears the bar, also after an error."""
        if self._bar is not None:
            self._bar.close()

    def _status(self, logs: Logs) -> str:
        done = int(logs["env_steps"]) - self._offset
        score, speed = logs["episode_return"], logs["steps_per_second"]
        parts = [
            f"{done:,}/{self._total:,} steps",
            f"return {score:.2f}" if math.isfinite(score) else "no episode has ended yet",
        ]
        if "val_episode_return" in logs:
            parts.append(f"validation {logs['val_episode_return']:.2f}")
        time_left = tqdm.format_interval((self._total - done) / speed)
        return "  ".join([*parts, f"{speed:,.0f} steps/s", f"ETA {time_left}"])
