"""What training prints."""

import math
import shutil
import sys
from typing import Any, Literal

import tensorflow as tf
from tqdm import tqdm

from agents_tk.core.callback import FitCallback
from agents_tk.core.types import Logs
from agents_tk.core.wording import number
from agents_tk.networks.encoder import image_notes
from agents_tk.training.learner import Learner
from agents_tk.training.trainer import Trainer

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


def announce(learner: Learner, twin_of: str | None) -> None:
    """Says where training runs, which is where the weights are, and how it reads the env."""
    places = learner.replicas.devices.values() or [learner.env_steps.value.device]
    specs = map(tf.DeviceSpec.from_string, places)
    names = [f"{spec.device_type}:{spec.device_index}" for spec in specs]
    text = f"Training on {'the CPU' if names == ['CPU:0'] else ', '.join(names)}."
    if shutil.which("nvidia-smi") and not tf.config.list_physical_devices("GPU"):
        text += ' TensorFlow finds no GPU. To use one: pip install "agents-tk[gpu]"'
    print(text)
    announce_twin(twin_of)
    for note in image_notes(learner.policy.encoder, learner.policy.spec.observation):
        print(note)


class ProgressBar(FitCallback):
    """Shows env steps, return, speed and the time left, over the whole call of `fit`."""

    def __init__(self, trainer: Trainer, total: int) -> None:
        super().__init__()
        self._trainer, self._total = trainer, total
        self._bar: Any = None

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self._bar is None and self.params["verbose"] == 1:
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(
                desc="compiling",
                total=self._total,
                initial=self._trainer.done,
                file=sys.stdout,
                bar_format=layout,
                dynamic_ncols=True,
                leave=False,
            )

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if self._bar is not None:
            self._bar.set_description_str(self._status(logs), refresh=False)
            self._bar.update(min(self._trainer.done, self._total) - self._bar.n)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        epochs = str(self.params["epochs"])
        tqdm.write(f"Epoch {epoch + 1:>{len(epochs)}}/{epochs}  {self._status(logs)}", sys.stdout)
        sys.stdout.flush()

    def on_fit_exit(self, error: BaseException | None) -> None:
        if self._bar is not None:
            self._bar.close()

    def _status(self, logs: Logs) -> str:
        done = self._trainer.done
        score, speed = logs.get("episode_return"), logs["steps_per_second"]
        parts = [f"{done:,}/{self._total:,} steps"]
        if score is not None:
            parts.append(
                f"return {score:.2f}" if math.isfinite(score) else "no episode has ended yet"
            )
        if "loss" not in logs:
            parts.append("no update yet")
        elif score is None:
            parts.append(f"loss {logs['loss']:.4g}")
        if "rating" in logs:
            parts.append(f"rating {logs['rating']:.0f}")
        if "val_episode_return" in logs:
            parts.append(f"validation {number(logs['val_episode_return'], '', score is None)}")
        time_left = tqdm.format_interval(max(self._total - done, 0) / speed)
        return "  ".join([*parts, f"{speed:,.0f} steps/s", f"ETA {time_left}"])
