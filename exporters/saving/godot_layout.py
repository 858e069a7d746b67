"""The tensors of the ONNX file that Godot RL Agents' plugin loads."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from exporters.formats.specs import ArraySpec, PolicySpec, named_leaves
from exporters.runtime.interface import Arrays

# The plugin may draw from the logits. With this lead, it gets the greedy choice all the same.
CHOSEN_LOGIT = 100.0
_STATE_IN, _STATE_OUT, _OUTPUT = "state_ins", "state_outs", "output"


class GodotLayout:
    """Each observation is a flat float input. All the actions' heads are one output."""

    def __init__(self, spec: PolicySpec) -> None:
        if spec.state or spec.action_mask:
            raise ValueError(
                "Godot's plugin gives a policy no memory and no mask. Use the onnx format."
            )
        self._observations = dict(named_leaves(spec.observation, "observation"))
        self._actions = dict(named_leaves(spec.action, "action"))
        if any(leaf.dtype.kind != "f" and leaf.shape for leaf in self._actions.values()):
            raise ValueError("Each of Godot's discrete actions is one choice. Use the onnx format.")
        self._keys = {name: name.partition("/")[2] or "obs" for name in self._observations}
        for name, key in self._keys.items():
            if "2d" in key and self._observations[name].dtype == np.uint8:
                raise ValueError(
                    f"Godot's plugin cannot feed the camera {key!r} to a model: its cameras give "
                    "hex text, and its inference takes only arrays of floats. Use the onnx format, "
                    "and run that from your own code, or train on sensors that give floats."
                )
        # Unless all actions are continuous, the plugin skips log-stds after each one's means.
        self._copies = 2 if any(x.dtype.kind != "f" for x in self._actions.values()) else 1

    def wrap(self, policy: Callable[..., Mapping[str, Any]]) -> tuple[Any, list[tf.TensorSpec]]:
        """Returns a function of the plugin's inputs, and their specs."""

        def act(*tensors: tf.Tensor) -> dict[str, Any]:
            pairs = zip(self._observations.items(), tensors, strict=False)
            action = policy(
                **{
                    key: tf.cast(tf.reshape(x, (-1, *leaf.shape)), leaf.dtype)
                    for (key, leaf), x in pairs
                }
            )
            heads = [self._head(leaf, action[name]) for name, leaf in self._actions.items()]
            return {_OUTPUT: tf.concat(heads, axis=1), _STATE_OUT: tf.identity(tensors[-1])}

        specs = [
            tf.TensorSpec((None, math.prod(leaf.shape)), name=self._keys[name])
            for name, leaf in self._observations.items()
        ]
        return tf.function(act, autograph=False), [*specs, tf.TensorSpec((None,), name=_STATE_IN)]

    def read(self, run: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
        """Runs such a model on a policy's inputs, and reads its actions as the plugin does."""
        flat = {self._keys[k]: x.reshape(len(x), -1).astype(np.float32) for k, x in inputs.items()}
        rows = len(next(iter(flat.values())))
        left, action = run(flat | {_STATE_IN: np.zeros(rows, np.float32)})[_OUTPUT], {}
        for name, leaf in self._actions.items():
            if leaf.dtype.kind == "f":
                size = math.prod(leaf.shape)
                value, left = (
                    left[:, :size].reshape(-1, *leaf.shape),
                    left[:, size * self._copies :],
                )
            else:
                size = int(leaf.maximum) + 1
                value, left = left[:, :size].argmax(axis=1), left[:, size:]
            action[name] = value.astype(leaf.dtype)
        return action

    def _head(self, leaf: ArraySpec, action: tf.Tensor) -> tf.Tensor:
        if leaf.dtype.kind != "f":
            is_chosen = action[:, None] == np.arange(leaf.maximum + 1, dtype=leaf.dtype)
            return CHOSEN_LOGIT * tf.cast(is_chosen, tf.float32)
        means = tf.reshape(tf.cast(action, tf.float32), (-1, math.prod(leaf.shape)))
        return tf.concat([means, 0 * means - CHOSEN_LOGIT][: self._copies], axis=1)
