"""How much of training XLA compiles, and why."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from agents_tk.networks.inspection import UPDATING_LAYERS, has_convolutions
from exporters.runtime.devices import has_gpu
from exporters.runtime.internals import all_layers


@dataclasses.dataclass(frozen=True)
class XlaUse:
    """With `updates_alone`, each update is an XLA program, and the loops around it are not."""

    is_used: bool
    updates_alone: bool = False
    fallback: str | None = None

    def alone(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles part of an update, unless the loops around it are compiled, or nothing is."""
        if self.updates_alone:
            return tf.function(function, jit_compile=True, autograph=False)
        return function


REFUSED_BY_KERAS = XlaUse(
    False, fallback="Keras refuses XLA with op determinism, run_eagerly, or some layers or devices."
)


def choose(agent: Any, run_eagerly: bool, jit_compile: Any, loop_obstacle: str | None) -> XlaUse:
    """Reads the arguments of `compile`."""
    if agent.replicas.strategy:
        loop_obstacle = "Replicas meet between two updates."
        if jit_compile is True:
            return XlaUse(True, True, loop_obstacle)
    if jit_compile != "auto":
        return XlaUse(bool(jit_compile), False, None if jit_compile else "`jit_compile` is False.")
    if obstacle := "`run_eagerly` is True." if run_eagerly else agent._obstacle_to_xla():
        return XlaUse(False, False, obstacle)
    return XlaUse(True, loop_obstacle is not None, loop_obstacle)


def obstacle_to_loops(layer: keras.Layer) -> str | None:
    """Says why XLA should compile only each update of these layers."""
    is_slow = has_convolutions(layer) and not has_gpu()
    return "On a CPU, XLA's convolutions are slow inside a loop." if is_slow else None


def require_mirrored(agent: Any, optimizer: keras.optimizers.Optimizer) -> None:
    """Raises unless every replica can compute with the agent's variables, and change none."""
    if not (strategy := agent.replicas.strategy):
        return
    for variable in (*agent.weights, *optimizer.variables):
        if not strategy.extended.variable_created_in_scope(variable.value):
            raise ValueError(
                f"'{variable.path}' was made outside the strategy's scope. Make the agent's "
                "networks and its optimizer inside it."
            )
    for layer in all_layers(agent):
        if isinstance(layer, UPDATING_LAYERS) and layer.trainable:
            raise ValueError(
                f"Replicas cannot share the statistics of the layer '{layer.name}'. Freeze it, or "
                "use LayerNormalization."
            )


def report(agent: Any, xla: XlaUse) -> dict[str, Any]:
    """Does the work of `Agent.compile_report`. Before a `fit`, much of it is None."""
    facts = agent.continuity.start_up()
    compiler = "XLA for each update" if xla.updates_alone else "XLA" if xla.is_used else "graph"
    fused, reasons = None, [xla.fallback]
    if agent.run_eagerly:
        compiler, fused = "eager", "nothing"
    elif facts:
        fused = "collecting and learning" if facts["is_fused"] else "learning"
        reasons.append(None if facts["is_fused"] else facts["why_not_fused"])
    times = "trace_seconds", "compile_seconds", "first_run_seconds"
    return {
        "compiler": compiler,
        "fused": fused,
        "fallback": " ".join(filter(None, reasons)) or None,
        **{name: facts.get(name) for name in times},
    }
