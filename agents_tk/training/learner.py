"""All that the training loop knows of an agent."""

from collections.abc import Sequence
from typing import Literal, Protocol

import keras

from agents_tk.collectors.base import PolicyOwner
from agents_tk.collectors.totals import Totals
from agents_tk.core.annealing import FitSpan
from agents_tk.core.coefficients import Coefficients
from agents_tk.core.logs import LogVector
from agents_tk.core.randomness import derive
from agents_tk.core.types import Logs, Rollout, Seed, Tensor
from exporters.formats.wrapper_stack import WrapperStack

# The streams of random numbers within an iteration.
START, COLLECT, LEARN, LAYERS, SAMPLE = range(5)


class Learner(PolicyOwner, Protocol):
    """`Agent` documents the members."""

    coefficients: Coefficients
    fit_span: FitSpan
    log_vector: LogVector

    # Keras's.
    optimizer: keras.optimizers.Optimizer
    trainable_variables: list[keras.Variable]
    jit_compile: bool
    steps_per_execution: int | Literal["auto"]
    stop_training: bool
    history: keras.callbacks.History

    def prepare(self, num_envs: int, length: int | None = None) -> int: ...

    def enter(self, wrappers: WrapperStack) -> None: ...

    def run_iteration(self, rollout: Rollout, totals: Totals) -> tuple[Tensor, Tensor]: ...

    def env_steps_per_execution(self) -> int: ...

    def confirm_memory(self) -> None: ...

    def learning_rates(self) -> list[float]: ...

    def set_learning_rates(self, rates: Sequence[float]) -> None: ...

    def annealing_logs(self) -> Logs: ...

    def metric_logs(self) -> Logs: ...

    def reset_metrics(self) -> None: ...

    def restart_note(self) -> str | None: ...

    def offline_note(self, has_episodes: bool) -> str | None: ...

    def warm_up_note(self, updates: int, last_start: int) -> str | None: ...


def iteration_seed(learner: PolicyOwner, stream: int) -> Seed:
    """Seeds follow from the agent's seed and its saved iteration count, so runs resume."""
    return derive(derive(learner.root_seed.value(), learner.iterations), stream)
