"""Running a trace under its canonical name, so that equal ones share one XLA program."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from agents_tk.core import canonical, program_cache
from agents_tk.core.types import Tensor
from exporters.formats.specs import pack
from exporters.runtime.internals import direct_call, must_compile, register_functions


class SharedProgram:
    """A concrete function, from flat tensors to flat tensors, as `direct_call` gives it."""

    def __init__(self, function: Any) -> None:
        definitions = canonical.definitions(function)
        self._function, self._name = function, definitions[-1].signature.name
        weakref.finalize(self, register_functions(definitions)).atexit = False
        self._call = direct_call(function, self._name)
        self._awaits_compiling = must_compile(definitions[-1])

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not self._awaits_compiling:
            return self._call(tensors)
        self._awaits_compiling = False
        try:
            with program_cache.compiling(self._name):
                return self._call(tensors)
        except tf.errors.OpError:
            # Either the cache was stale, or the trace as it was can point at the line at fault.
            self._call = direct_call(self._function)
        return self._call(tensors)


def sharing(function: Any) -> Callable[..., Any]:
    """Returns a `tf.function` of nests of tensors as one whose traces are `SharedProgram`s."""
    programs: dict[str, tuple[SharedProgram, Any]] = {}

    def call(*arguments: Any) -> Any:
        tensors = [tf.convert_to_tensor(x) for x in tf.nest.flatten(arguments)]
        kinds = [f"{x.dtype.name}{tuple(x.shape)}" for x in tensors]
        # TensorFlow's own search for a trace takes longer than a small program runs.
        if (key := repr(tf.nest.pack_sequence_as(arguments, kinds))) not in programs:
            concrete = function.get_concrete_function(*tf.nest.pack_sequence_as(arguments, tensors))
            programs[key] = SharedProgram(concrete), concrete.structured_outputs
        program, layout = programs[key]
        return pack(layout, program(tensors))

    return call
