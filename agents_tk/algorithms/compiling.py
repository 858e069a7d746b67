"""An agent's side of Keras's `compile`: its optimizer, and how much of training XLA compiles."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import keras
import tensorflow as tf

from agents_tk.core.annealing import FitSpan
from agents_tk.core.coefficients import Coefficients
from agents_tk.core.randomness import RootSeed
from agents_tk.core.replicas import Replicas
from agents_tk.core.rules import COUNT_OR_AUTO
from agents_tk.core.tensors import own_function
from agents_tk.core.types import Logs, Tensor
from agents_tk.networks.inspection import UPDATING_LAYERS, has_convolutions, why_not_xla
from agents_tk.policies.exportable import ExportablePolicy, seeded_actor
from agents_tk.settings.shared import AgentSettings
from agents_tk.training.own_loop import OwnLoop
from agents_tk.training.trainer import Trainer
from exporters.runtime.devices import has_gpu
from exporters.runtime.internals import all_layers, optimized_variables, outside_any_scope

# Groups that are clipped apart, by the places of their variables among the agent's trainable ones.
Gradients: TypeAlias = dict[tuple[int, ...], list[Tensor]]

OWN_LOSS = (
    "To change what an agent minimises, subclass it and override `loss(self, batch)`. That "
    'returns a dict with a "loss". To run the steps yourself, use `collect` and '
    "`train_on_rollout`."
)
_SUPERVISED = "loss", "loss_weights", "metrics", "weighted_metrics"


@dataclasses.dataclass(frozen=True)
class _XlaUse:
    """With `updates_alone`, each update is an XLA program, and the loops around it are not."""

    is_used: bool
    updates_alone: bool = False
    fallback: str | None = None


_REFUSED_BY_KERAS = _XlaUse(
    False, fallback="Keras refuses XLA with op determinism, run_eagerly, or some layers or devices."
)


class CompiledModel(keras.Model):
    """The lowest of `Agent`'s base classes. `Agent` sets and documents these attributes."""

    policy: ExportablePolicy
    settings: AgentSettings
    coefficients: Coefficients
    fit_span: FitSpan
    replicas: Replicas
    seed: int
    root_seed: RootSeed
    trainer: Trainer
    _own_loop: OwnLoop

    def compile(
        self,
        optimizer: keras.optimizers.Optimizer | str | None = None,
        *,
        run_eagerly: bool = False,
        jit_compile: bool | Literal["auto"] = "auto",
        steps_per_execution: int | Literal["auto"] = "auto",
        **others: Any,
    ) -> None:
        """Sets the optimizer, and how training is compiled. A new agent needs no call of this.

        Args:
            optimizer: Any Keras optimizer, or its name. It brings its own learning rate, unless
                the agent's `learning_rate` is a schedule. None keeps the present optimizer, which
                at first is Adam.
            run_eagerly: Whether to run every op from Python. It is slow, but `print` and
                debuggers then see real values.
            jit_compile: Whether to compile training with XLA. `"auto"` does, unless a layer does
                not support XLA. With convolutions on a CPU, or with images in host memory, it
                compiles each update but not the loops around them. False starts sooner.
            steps_per_execution: How many iterations run between two calls of the callbacks' batch
                hooks. It does not change what is learnt.
            **others: Keras's other arguments, such as `loss` and `metrics`, are refused. To change
                the loss, override the agent's method `loss`.

        Example:
            >>> agent = atk.PPO("CartPole-v1", seed=0)
            >>> agent.compile(keras.optimizers.RMSprop(3e-4), jit_compile=False)
            >>> agent.compile_report()["compiler"]
            'graph'
        """
        for name in others:
            hint = f" {OWN_LOSS} That dict's other keys are logged." * (name in _SUPERVISED)
            raise TypeError(f"An agent's `compile` takes no `{name}`.{hint}")
        steps_per_execution = COUNT_OR_AUTO.check("steps_per_execution", steps_per_execution)
        if jit_compile not in (True, False, "auto"):
            raise ValueError(f'`jit_compile` must be a bool or "auto". Received: {jit_compile!r}')
        with self.replicas.scope():
            optimizer = self._optimizer_for(optimizer)
            xla = self._choose_xla(run_eagerly, jit_compile)
            whole = xla.is_used and not self.replicas.strategy
            super().compile(optimizer, run_eagerly=run_eagerly, jit_compile=whole)
            # Callbacks read and restore the optimizer's variables before the first update.
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
        if whole and not self.jit_compile:
            xla = _REFUSED_BY_KERAS
        self._xla, self.uses_xla = xla, xla.is_used
        self.jit_compile: bool = xla.is_used and not xla.updates_alone
        self.steps_per_execution = steps_per_execution
        self._jit_compile_choice = jit_compile
        self._follow_learning_rate(False)
        self._forget_traces()

    def recompile(self) -> None:
        """Compiles again, with the same optimizer and options."""
        self.compile(**self._compile_options())

    def follow_changes(self) -> None:
        """Makes training notice layers that you froze or unfroze, and changes to a compiled env.

        `fit` does this as it starts. Call it yourself after such a change in a callback or in
        your own loop.
        """
        self._follow_frozen_layers()
        self.trainer.doubt_env()

    def compile_report(self) -> dict[str, Any]:
        """Reports how training is compiled. Look here first if training is slower than expected.

        Returns:
            A dict. `compiler` is `"XLA"`, `"XLA for each update"`, `"graph"` or `"eager"`. `fused`
            says which work runs as one program, and `fallback` why anything is not fully compiled.
            `trace_seconds`, `compile_seconds` and `first_run_seconds` are the start-up times.
            Whatever is not known before the first `fit` is None until then.
        """
        xla, program = self._xla, self.trainer.program
        compiler = "XLA for each update" if xla.updates_alone else "XLA" if xla.is_used else "graph"
        fused, reasons = None, [xla.fallback]
        if self.run_eagerly:
            compiler, fused = "eager", "nothing"
        elif program and program.is_fused:
            fused = "collecting and learning"
        elif program:
            fused, is_local = "learning", program.collector.is_local
            reasons.append("The env runs in Python." if is_local else "Others play the envs.")
        times = "trace_seconds", "compile_seconds", "first_run_seconds"
        return {
            "compiler": compiler,
            "fused": fused,
            "fallback": " ".join(filter(None, reasons)) or None,
            **{name: program and program.start_up.get(name) for name in times},
        }

    @property
    def train_function(self) -> Any:
        """The traced training, which some callbacks read. TensorFlow would track an attribute."""
        return self.trainer.program and self.trainer.program.train_function

    @train_function.setter
    def train_function(self, _: None) -> None:
        pass

    def learning_rates(self) -> list[float]:
        """Returns the present rate of the optimizer, or of each that it is made of."""
        rates = (owner.learning_rate for owner in rate_owners(self.optimizer))
        return [float(keras.ops.convert_to_numpy(rate)) for rate in rates]

    def set_learning_rates(self, rates: Sequence[float]) -> None:
        """Takes such a list. An optimizer with a schedule of its own keeps to that."""
        for owner, rate in zip(rate_owners(self.optimizer), rates, strict=False):
            if isinstance(owner.learning_rate, keras.Variable):
                owner.learning_rate.assign(rate)

    def annealing_logs(self) -> Logs:
        """Returns the rate that the next iteration is to learn at, if this `fit` lowers that."""
        if self._annealed_rates() and (share := float(self.fit_span.share_left())) < 1:
            return {"learning_rate": float(f"{self.learning_rates()[0] * share:.7g}")}
        return {}

    def gradients(
        self, tape: tf.GradientTape, loss: Tensor, variables: Sequence[keras.Variable]
    ) -> Gradients:
        """Computes the gradients of a loss, for an algorithm that overrides `update`.

        Args:
            tape: The `tf.GradientTape` that recorded the loss.
            loss: A scalar tensor.
            variables: Those of the agent's trainable variables that this loss trains.

        Returns:
            A dict that holds the gradients as one group. `max_gradient_norm` clips each group
            separately. Join the groups of several losses with `|`.
        """
        gradients = tape.gradient(
            loss,
            [variable.value for variable in variables],
            self.optimizer.scale_loss(tf.constant(1.0)),
            unconnected_gradients=tf.UnconnectedGradients.ZERO,
        )
        # An Embedding's gradient is sparse, and its repeated rows would distort the norm.
        return {self._places(variables): list(map(tf.convert_to_tensor, gradients))}

    def variables_besides(self, *layers: keras.Layer) -> list[keras.Variable]:
        """Returns the trainable variables that are not these layers'."""
        left_out = {id(x) for layer in layers for x in layer.trainable_variables}
        return [x for x in self.trainable_variables if id(x) not in left_out]

    def _annealed_rates(self) -> list[keras.Variable]:
        settings = self.settings
        if not settings.anneal_learning_rate or callable(settings.learning_rate):
            return []
        rates = (owner.learning_rate for owner in rate_owners(self.optimizer))
        return [rate for rate in rates if isinstance(rate, keras.Variable)]

    @contextlib.contextmanager
    def _annealing(self) -> Iterator[None]:
        """Lowers the rates for one iteration. Whoever saves or sets them sees the full ones."""
        full = [(rate, tf.identity(rate.value)) for rate in self._annealed_rates()]
        for rate, value in full:
            rate.assign(value * self.fit_span.share_left())
        try:
            yield
        finally:
            for rate, value in full:
                rate.assign(value)

    def _places(self, variables: Sequence[keras.Variable]) -> tuple[int, ...]:
        place = {id(variable): index for index, variable in enumerate(self.trainable_variables)}
        return tuple(place[id(variable)] for variable in variables)

    def _apply(self, groups: Gradients) -> None:
        """Takes one step of the optimizer, which leaves alone any variable without a gradient."""
        optimizer, variables, pairs = self.optimizer, self.trainable_variables, []
        for key, gradients in groups.items():
            if key and (largest := self.coefficients["max_gradient_norm"]) is not None:
                gradients, _ = tf.clip_by_global_norm(gradients, optimizer.scale_loss(largest))
            # Keras refuses a mix of tensors from inside and outside a loop.
            pairs += [
                (tf.identity(x), variables[place]) for x, place in zip(gradients, key, strict=True)
            ]
        members = getattr(optimizer, "optimizers", ())
        if not members or len(pairs) == len(variables):
            if pairs:
                optimizer.apply_gradients(pairs)
            return
        for member in members:  # A MultiOptimizer itself wants every gradient.
            owned = set(map(id, optimized_variables(member)))
            if own := [pair for pair in pairs if id(pair[1]) in owned]:
                member.apply_gradients(own)
        optimizer.iterations.assign_add(1)

    def _as_update(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles one update by itself, if that pays and the loops around it are not compiled."""
        return function if self.replicas.strategy else self._alone(function)

    def _on_replicas(self, function: Callable[..., Any], data: Any, *more: Tensor) -> Any:
        """Runs the pure part of an update, as `Replicas.average` does."""
        if not self.replicas.strategy:
            return function(data, None, *more)
        return self.replicas.average(self._alone(function), data, *more)

    def _alone(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._xla.updates_alone:
            return own_function(function, jit_compile=True)
        return function

    def _compile_options(self) -> dict[str, Any]:
        return {
            "run_eagerly": self.run_eagerly,
            # "auto" stays so, to be decided again on the machine that loads it.
            "jit_compile": self._jit_compile_choice,
            "steps_per_execution": self.steps_per_execution,
        }

    def _follow_frozen_layers(self) -> None:
        if tuple(map(id, self.trainable_variables)) != self._trained:
            self.recompile()

    def _follow_learning_rate(self, has_changed: bool) -> None:
        if has_changed or callable(self.settings.learning_rate):
            for optimizer in rate_owners(self.optimizer):
                optimizer.learning_rate.assign(self.coefficients["learning_rate"])

    def _forget_traces(self) -> None:
        with outside_any_scope():
            self._actor = seeded_actor(self.policy, self.seed)
        self._forget_program()

    def _forget_program(self) -> None:
        self.trainer.program = None
        self._own_loop.forget_traces()

    def _optimizer_for(self, given: Any) -> keras.optimizers.Optimizer:
        if given is None and not self.compiled:
            given = keras.optimizers.Adam(float(self.coefficients["learning_rate"]), epsilon=1e-5)
        optimizer = keras.optimizers.get(self.optimizer if given is None else given)
        trained = tuple(map(id, self.trainable_variables))
        if self.compiled and optimizer is self.optimizer and trained != self._trained:
            # Layers were frozen or thawed, and an optimizer serves one set of variables for good.
            optimizer = type(optimizer).from_config(optimizer.get_config())
        if callable(self.settings.learning_rate) and has_own_schedule(optimizer):
            raise ValueError(
                "The agent's `learning_rate` is a schedule, and so is the optimizer's. Drop one."
            )
        if self.replicas.strategy:
            self._require_mirrored(self.replicas.strategy, optimizer)
        self._trained: tuple[int, ...] = trained
        return optimizer

    def _require_mirrored(
        self, strategy: tf.distribute.Strategy, optimizer: keras.optimizers.Optimizer
    ) -> None:
        """Raises unless every replica can compute with the agent's variables, and change none."""
        for variable in (*self.weights, *optimizer.variables):
            if not strategy.extended.variable_created_in_scope(variable.value):
                raise ValueError(
                    f"'{variable.path}' was made outside the strategy's scope. Make the agent's "
                    "networks and its optimizer inside it."
                )
        for layer in all_layers(self):
            if isinstance(layer, UPDATING_LAYERS) and layer.trainable:
                raise ValueError(
                    f"Replicas cannot share the statistics of the layer '{layer.name}'. Freeze it, "
                    "or use LayerNormalization."
                )

    def _choose_xla(self, run_eagerly: bool, jit_compile: bool | str) -> _XlaUse:
        why_not_loops = self._why_not_xla_loops()
        if self.replicas.strategy:
            why_not_loops = "Replicas meet between two updates."
            if jit_compile is True:
                return _XlaUse(True, True, why_not_loops)
        if jit_compile != "auto":
            reason = None if jit_compile else "`jit_compile` is False."
            return _XlaUse(bool(jit_compile), False, reason)
        if reason := "`run_eagerly` is True." if run_eagerly else self._why_not_xla():
            return _XlaUse(False, False, reason)
        return _XlaUse(True, why_not_loops is not None, why_not_loops)

    def _layers_in_training(self) -> list[keras.Layer]:
        return [self]

    def _why_not_xla(self) -> str | None:
        return next(filter(None, map(why_not_xla, self._layers_in_training())), None)

    def _why_not_xla_loops(self) -> str | None:
        is_slow = any(map(has_convolutions, self._layers_in_training())) and not has_gpu()
        return "On a CPU, XLA's convolutions are slow inside a loop." if is_slow else None


def rate_owners(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """Returns the optimizers that have a learning rate of their own."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(inner, "optimizers", [inner]))


def has_own_schedule(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether a rate is computed from the count of updates, and so is no variable."""
    return not all(isinstance(x.learning_rate, keras.Variable) for x in rate_owners(optimizer))
