"""Running a trace under its canonical name, so that equal ones share one XLA program."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from agents_tk.core import canonical, program_cache
from agents_tk.core.types import Nest, Tensor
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
    programs: dict[Hashable, tuple[SharedProgram, Nest]] = {}

    def call(*arguments: Any) -> Any:
        arguments = tf.nest.map_structure(tf.convert_to_tensor, arguments)
        if (layout := _layout(arguments)) not in programs:
            concrete = function.get_concrete_function(*arguments)
            programs[layout] = SharedProgram(concrete), concrete.structured_outputs
        program, outputs = programs[layout]
        return pack(outputs, program(tf.nest.flatten(arguments)))

    return call


def _layout(nest: Nest) -> Hashable:
    """TensorFlow's own search for a trace takes longer than a small program runs."""
    if isinstance(nest, tf.Tensor):
        return nest.dtype, *nest.shape
    if isinstance(nest, list | tuple):
        return type(nest), *map(_layout, nest)
    if isinstance(nest, Mapping):
        return type(nest), *((key, _layout(value)) for key, value in nest.items())
    raise TypeError(f"Keep tensors in dicts and tuples. Received a {type(nest).__name__}.")
