"""A policy in training, in the forms that a simulator can run without Python.

Only the network travels. A model takes its weights as inputs, so it is converted and sent once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.specs import choice_counts
from agents_tk.core.tensors import ancestors, flatten_rows, map_nest
from agents_tk.core.types import Nest, Tensor, TimeStep
from agents_tk.networks.encoder import DefaultEncoder
from agents_tk.policies.actor_critic import ActorCritic
from agents_tk.policies.bounded import BoundedPolicy, DeterministicPolicy
from agents_tk.policies.exportable import ExportablePolicy
from agents_tk.policies.q_policy import QPolicy
from agents_tk_client import networks
from agents_tk_client.noise import NOISE_CORRELATION
from agents_tk_client.wire import Kind, Message, WireError
from exporters.formats.specs import ArraySpec, pack
from exporters.runtime.internals import direct_reader
from exporters.runtime.quiet import without_advice
from exporters.saving import converters, samples, verification

Weights = Sequence[np.ndarray]


class PortablePolicy:
    """Describes any snapshot of a policy's weights.

    Attributes:
        state_sizes: The size of each array of its memory, which travels as flat floats.
    """

    def __init__(self, policy: ExportablePolicy) -> None:
        self.policy = policy
        self.state_sizes: Sequence[int] = [
            math.prod(leaf.shape) for leaf in tf.nest.flatten(policy.spec.state)
        ]
        self._places = {id(weight): place for place, weight in enumerate(policy.weights)}
        self._read = direct_reader([weight.value for weight in policy.weights])
        self._used: list[int] = []
        self._models: dict[str, bytes] = {}
        self._obstacles: dict[str, str] = {}

    def snapshot(self) -> Weights:
        """Returns copies of the present weights."""
        return [np.array(value) for value in self._read()]

    def describe(self, weights: Weights, formats: Sequence[str], is_first: bool) -> Message:
        """Returns the policy in the first of the formats that can hold it."""
        if not (form := next((name for name in formats if self._can_make(name)), None)):
            reasons = "".join(
                f" {name}: {self._obstacles[name]}" for name in formats if name in self._obstacles
            )
            raise WireError(
                "format",
                f"The policy cannot be sent as any of {list(formats)}. The formats are "
                f"{list(networks.FORMATS)}.{reasons}",
            )
        rule, variables = _sampling_rule(self.policy)
        arrays = {name: weights[self._places[id(x)]] for name, x in variables.items()}
        if self.policy.action_layout.continuous_size:
            arrays["action_center"], arrays["action_scale"] = self.policy.action_layout.ranges()
        if isinstance(self.policy, BoundedPolicy) and self.policy.settings.noise_correlation:
            arrays[NOISE_CORRELATION] = np.array(self.policy.settings.noise_correlation, "f4")
        if self.state_sizes:
            arrays["state_sizes"] = np.array(self.state_sizes, np.int64)
        if form == "weights":
            names, parts = zip(*self._layers(weights), strict=True)
            values = [np.asarray(value, np.float32) for part in parts for value in part]
        else:
            names, values = (), [weights[place] for place in self._used]
            arrays |= {"model": np.frombuffer(self._models[form], np.uint8)} if is_first else {}
        arrays |= {f"weight_{index}": value for index, value in enumerate(values)}
        return Message(Kind.SUCCESS, " ".join([form, rule, *names]), arrays)

    def _can_make(self, form: str) -> bool:
        if obstacle := why_not_portable(self.policy):
            self._obstacles[form] = obstacle
        if form in networks.FORMATS and form not in self._models | self._obstacles:
            try:
                self._models[form] = (
                    self._require_plain() if form == "weights" else self._convert(form)
                )
            except Exception as error:  # Neither the converters nor the runtimes have a base class.
                self._obstacles[form] = str(error)[:500]
        return form in self._models

    def _require_plain(self) -> bytes:
        policy, encoder = self.policy, self.policy.encoder
        is_flat = isinstance(encoder, DefaultEncoder) and not encoder.image_networks
        if not is_flat or policy.spec.state or _perceptron(policy) is None:
            raise ValueError(
                "It has images, a memory, stacked frames, or a network of the user's own."
            )
        return b""

    def _layers(self, weights: Weights) -> Iterator[tuple[str, Sequence[np.ndarray]]]:
        def values(*variables: keras.Variable) -> list[np.ndarray]:
            return [weights[self._places[id(variable)]] for variable in variables]

        normalizer, columns = self.policy.normalizer, []
        with keras.StatelessScope(
            zip(normalizer.weights, values(*normalizer.weights), strict=True)
        ):
            transforms = normalizer.transforms()
        for place, leaf in enumerate(tf.nest.flatten(self.policy.spec.observation)):
            size = choice_counts(leaf).sum() if leaf.categorical else math.prod(leaf.shape)
            rows = transforms.get(place, (0, 1, np.finfo(np.float32).max))
            columns.append([np.broadcast_to(np.ravel(row), size) for row in rows])
        yield "standardize", list(np.concatenate(columns, axis=1))
        for layer in (layers := _in_order(_perceptron(self.policy))):
            if isinstance(layer, keras.layers.LayerNormalization):
                yield "normalize", values(layer.gamma, layer.beta)
                continue
            if isinstance(layer, keras.layers.Dense):
                pair = values(*layer.weights)
                yield (
                    "dense",
                    [_as_scores(self.policy, x) for x in pair] if layer is layers[-1] else pair,
                )
            if (activation := layer.activation.__name__) != "linear":
                yield activation, []

    def _convert(self, form: str) -> bytes:
        converters.require_packages(form)
        spec, weights = self.policy.spec, self.snapshot()
        questions = samples.make_inputs(spec, self.policy.seen.ranges()).items()
        inputs = {
            f"{part}_{index}": value
            for part in ("observation", "state")
            for index, value in enumerate(x for key, x in questions if key.startswith(part))
        }
        inputs |= {name: np.array(_flat(x)) for name, x in inputs.items() if "state" in name}
        specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, name) for name, x in inputs.items()]

        def with_weights(places: Sequence[int]) -> tuple[Any, list[tf.TensorSpec]]:
            own = [
                tf.TensorSpec(weights[place].shape, weights[place].dtype, f"weight_{index}")
                for index, place in enumerate(places)
            ]
            return tf.function(lambda *x: self._run(places, x), autograph=False), specs + own

        # The critic and the statistics of rewards stay behind.
        function, signature = with_weights(range(len(weights)))
        graph = function.get_concrete_function(*signature).graph
        needed = ancestors(graph.outputs)
        self._used = [
            i for i, x in enumerate(graph.inputs[len(specs) : len(signature)]) if x.op in needed
        ]
        function, signature = with_weights(self._used)
        inputs |= {f"weight_{index}": weights[place] for index, place in enumerate(self._used)}
        with without_advice():
            model = converters.FROM_FUNCTION[form](function, signature)
        with tf.device("CPU:0"):  # A GPU's TF32 would fail a valid model.
            outputs = {name: x.numpy() for name, x in function(*inputs.values()).items()}
        reference = verification.Reference(inputs, outputs)
        verification.require_match(
            reference, networks.load_model(form, model)(inputs), f"The {form} model"
        )
        return model

    def _run(self, places: Sequence[int], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        policy, left = self.policy, iter(inputs)
        observation, state = pack((policy.spec.observation, policy.spec.state), left)
        mapping = [
            (policy.weights[place], value) for place, value in zip(places, left, strict=True)
        ]
        with keras.StatelessScope(mapping):
            first = tf.zeros(tf.shape(inputs[0])[:1], tf.bool)
            features, state = policy.features(
                TimeStep(observation, (), first), read_state(policy.spec.state, state)
            )
            scores = policy.scores(features)
        states = {f"next_state_{index}": _flat(x) for index, x in enumerate(tf.nest.flatten(state))}
        return {"scores": scores, **states}


def read_state(spec: Nest, flat: Nest) -> Nest:
    """Gives a simulator's `[..., size]` floats the shapes and dtypes of a policy's state."""

    def read(leaf: ArraySpec, x: Tensor) -> Tensor:
        x = tf.reshape(x, (-1, *x.shape[1:-1], *leaf.shape))
        if leaf.dtype.kind in "iu":  # A category that is out of range could not be looked up.
            x = tf.minimum(tf.maximum(x, np.float32(leaf.minimum)), np.float32(leaf.maximum))
        return tf.cast(x, leaf.dtype)

    return map_nest(read, spec, flat)


def _flat(state: Tensor) -> Tensor:
    return flatten_rows(tf.cast(state, tf.float32))


def why_not_portable(policy: ExportablePolicy) -> str | None:
    """Says why a simulator cannot run a policy."""
    if not isinstance(policy, ActorCritic | QPolicy | BoundedPolicy):
        return "Its memory depends on the action, which a simulator draws by itself."
    if isinstance(policy, ActorCritic) and policy.later_heads:
        return "It is autoregressive."
    return "It has inputs for its critic alone." if policy.hidden_keys else None


def _sampling_rule(policy: ExportablePolicy) -> tuple[str, dict[str, keras.Variable]]:
    """Names the rule by which a simulator draws from the scores, and the weights that it needs."""
    if isinstance(policy, ActorCritic):
        return "stochastic", {} if policy.log_std is None else {"log_std": policy.log_std}
    if isinstance(policy, QPolicy):
        return "values", {"epsilon": policy.epsilon}
    noise = {"spread": policy.noise_std} if isinstance(policy, DeterministicPolicy) else {}
    return "squashed", {"epsilon": policy.warming_up, **noise}


def _perceptron(policy: ExportablePolicy) -> keras.Sequential | None:
    """Returns the network from the features to the scores, unless it is the user's."""
    if isinstance(policy, ActorCritic):
        return policy.actor if policy.network is None else None
    if policy.from_user:
        return None
    return policy.network if isinstance(policy, QPolicy) else policy.actor


def _as_scores(policy: ExportablePolicy, outputs: np.ndarray) -> np.ndarray:
    """Applies the linear map from that network's outputs to the scores, along the last axis."""
    if not isinstance(policy, QPolicy):
        return outputs
    means = outputs.reshape(*outputs.shape[:-1], len(policy.choices) + policy.dueling, -1).mean(-1)
    if not policy.dueling:
        return means
    return means[..., -1:] + means[..., :-1] - means[..., :-1].mean(-1, keepdims=True)


def _in_order(layer: keras.Layer) -> list[keras.Layer]:
    if not isinstance(layer, keras.Sequential):
        return [layer]
    return [inner for member in layer.layers for inner in _in_order(member)]
