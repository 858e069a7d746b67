"""A SavedModel in a graph session, which is how TF Serving runs it."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from exporters.formats import LOADED_FILES
from exporters.runtime.interface import Arrays, Layout, TensorLayout
from exporters.runtime.internals import SignatureDef, runtime_config, session_callable
from exporters.runtime.quiet import without_advice

_INITIALIZER = "__saved_model_init_op"


def acting_config(cpu_only: bool = False) -> tf.compat.v1.ConfigProto:
    """Returns the options of every session that acts, so that all round alike."""
    # On the calling thread, since handing a small network to another takes longer than it does.
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1)
    # Where oneDNN is on, its fused matrix product takes longer to set up than to run.
    config.graph_options.rewrite_options.remapping = config.graph_options.rewrite_options.OFF
    # A session with a config of its own knows nothing of `tf.config`, and would take every GPU.
    chosen = runtime_config()
    config.device_count["GPU"] = 0 if cpu_only else chosen.device_count["GPU"]
    if config.device_count["GPU"]:
        config.gpu_options.CopyFrom(chosen.gpu_options)
        config.gpu_options.allow_growth = True
    return config


class GraphSession:
    """A `Model` that needs none of the Python classes that were saved. Threads may share it.

    Args:
        folder: The SavedModel.
        strict: Whether to run each op just as it was saved, and on the CPU.
    """

    def __init__(self, folder: Path, strict: bool = False) -> None:
        config = acting_config(cpu_only=strict)
        config.allow_soft_placement = not strict
        if strict:
            config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        for name in LOADED_FILES:
            if not (folder / name).is_file():
                raise FileNotFoundError(f"'{folder}' is not a whole exported policy: no {name}.")
        try:
            with self._session.graph.as_default(), without_advice(), plainly_named(folder) as path:
                saved = tf.compat.v1.saved_model.load(self._session, ["serve"], str(path))
        except (
            tf.errors.OpError,
            DecodeError,
            OSError,
            RuntimeError,
            LookupError,
            ValueError,
        ) as error:
            cause = str(getattr(error.__context__ or error, "message", error)).strip()
            lines = [line for line in cause.splitlines() if "[[" not in line] or [cause]
            raise ValueError(
                f"'{folder}' is damaged ({lines[-1]}). Export the policy again."
            ) from error
        self.graph = saved.graph_def
        self.signatures: Mapping[str, SignatureDef] = {
            name: saved.signature_def[name]
            for name in sorted(saved.signature_def)
            if name != _INITIALIZER
        }
        self._callables: dict[str, tuple[Any, list[str], list[str]]] = {}

    @functools.cached_property
    def layouts(self) -> Mapping[str, Layout]:
        return layouts_of(self.signatures)

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        if signature not in self._callables:
            feeds, fetches = dict((found := self.signatures[signature]).inputs), dict(found.outputs)
            names = [[side[key].name for key in side] for side in (feeds, fetches)]
            run = session_callable(self._session, *names)
            self._callables[signature] = run, list(feeds), list(fetches)
        run, input_names, output_names = self._callables[signature]
        return dict(zip(output_names, run(*map(inputs.__getitem__, input_names)), strict=True))


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """Yields a path to the folder that TensorFlow's loader cannot mistake for a pattern."""
    if not set("[\\") & set(folder.absolute().as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        # On Windows only an administrator may make a link.
        yield shutil.copytree(folder, Path(scratch, "policy"))


def layouts_of(signatures: Mapping[str, SignatureDef]) -> dict[str, Layout]:
    """Returns what the signatures take and give."""

    def side(tensors: Mapping[str, Any]) -> dict[str, TensorLayout]:
        return {name: TensorLayout(shape_of(x), dtype_of(x)) for name, x in tensors.items()}

    named = {name: x for name, x in signatures.items() if name != _INITIALIZER}
    return {name: Layout(side(x.inputs), side(x.outputs)) for name, x in named.items()}


def shape_of(tensor: Any) -> tuple[int | None, ...]:
    """Returns the shape of a signature's tensor, with None for a free size."""
    return tuple(None if dim.size < 0 else dim.size for dim in tensor.tensor_shape.dim)


def dtype_of(tensor: Any) -> np.dtype:
    """Returns the dtype of a signature's tensor. Strings are objects."""
    return np.dtype(tf.as_dtype(tensor.dtype).as_numpy_dtype)
