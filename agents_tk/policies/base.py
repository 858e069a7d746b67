"""What every policy shares: the path from a raw observation to features, and serving."""

import abc
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.coefficients import Coefficients
from agents_tk.core.randomness import derive, make_seed
from agents_tk.core.specs import EnvSpec, without_keys
from agents_tk.core.tensors import flatten_rows, map_nest, merge_axes, scan, select, split_axes
from agents_tk.core.types import Choice, Logs, Nest, PolicyStep, Seed, Tensor, TimeStep, Transition
from agents_tk.maths.distributions import MASKED_LOGIT
from agents_tk.networks.encoder import DefaultEncoder, pixels_to_stretch, wants_statistics
from agents_tk.networks.images import find_layout
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.memory import Memory
from agents_tk.networks.normalization import ObservationNormalizer
from agents_tk.networks.stored import completed
from agents_tk.networks.user_layers import call_layer, require_layer
from agents_tk.networks.wiring import raw_leaves, recording_raw_readers
from agents_tk.policies.actions import ActionLayout
from agents_tk.policies.anchor import Anchor
from agents_tk.settings.shared import Settings
from exporters.formats.specs import ArraySpec, PolicySpec, named_leaves
from exporters.formats.wrapper_stack import WrapperStack
from exporters.runtime.acting import Actor
from exporters.runtime.live_acting import live_actor
from exporters.runtime.signatures import input_specs
from exporters.saving.samples import ROWS, ObservationSample

_NOTES = "notes"


class Policy(keras.Model, abc.ABC):
    """Normalises, encodes and remembers. A subclass chooses actions from the features.

    Args:
        env_spec: The env to act in.
        settings: The agent's settings.
        maker: The source of seeded layers.
        encoder: The user's encoder, or None for the default one.
        own_network: Whether the subclass has a user's network, which reads the observation itself
            unless an encoder or a memory comes before it.
        hidden: Keys of the observation that acting never sees, and an export does not take.

    Attributes:
        anchor: None, unless it has learnt from demonstrations or teachers.
        seen: A few observations from training, for an export to be checked on.
        wrappers: Those of the env that it was last trained in, or else was made for.
    """

    def __init__(
        self,
        env_spec: EnvSpec,
        settings: Settings,
        maker: LayerMaker,
        encoder: keras.Layer | None,
        own_network: bool,
        hidden: tuple[str, ...] = (),
    ) -> None:
        super().__init__(name="policy", autocast=False)
        self.env_spec, self._hidden = env_spec, frozenset(hidden)
        seen = dataclasses.replace(env_spec, observation=self.without_hidden(env_spec.observation))
        self.action_layout = ActionLayout(env_spec)
        default_encoder = encoder is None and not (own_network and settings.recurrent is None)
        shapes = [
            leaf.shape
            if settings.normalize_observations
            and wants_statistics(leaf, settings.image_layout, own_encoder=not default_encoder)
            else None
            for leaf in tf.nest.flatten(env_spec.observation)
        ]
        images = {
            place: pixels
            for place, leaf in enumerate(tf.nest.flatten(env_spec.observation))
            if settings.normalize_observations
            and default_encoder
            and (pixels := pixels_to_stretch(leaf, settings.image_layout))
        }
        self.normalizer = ObservationNormalizer(shapes, images, name="normalizer")
        if default_encoder:
            encoder = DefaultEncoder(seen, settings.image_layout, maker, name="encoder")
        self.encoder = require_layer("encoder", encoder)
        self.projection: Any = None
        self.memory: Any = None
        state = self._add_memory(settings, maker) if settings.recurrent else ()
        self.spec = PolicySpec(seen.observation, env_spec.action, env_spec.action_mask, state)
        self.seen, self.wrappers = ObservationSample(), WrapperStack()
        self.anchor: Anchor | None = None

    @abc.abstractmethod
    def noise(self, batch_size: Tensor, seed: Seed) -> Tensor:
        """Draws all the `[B, N]` random numbers that acting needs. A rollout draws them at once."""

    @abc.abstractmethod
    def choose(self, features: Nest, action_mask: Nest, noise: Tensor | None) -> Choice:
        """Chooses an action. Without noise, it is the greedy one."""

    def call(self, step: TimeStep, state: Nest = (), noise: Tensor | None = None) -> PolicyStep:
        """Takes one acting step for a batch."""
        features, state = self.features(step, state)
        action, extras, scores = self.choose(features, step.action_mask, noise)
        # Where it is fused with a matrix product, a ReLU turns the NaN of an encoder into 0.
        watched = [scores] if self.user_encoder() is None else [scores, features]
        return PolicyStep(action, state, extras, watched)

    def initial_state(self, batch_size: int) -> Nest:
        """Returns the state at the start of an episode."""
        return zeros(self.spec.state, batch_size)

    def explore(self, step: TimeStep, state: Nest, noise: Tensor) -> PolicyStep:
        """Takes one acting step in training, which may differ from what is exported."""
        return self.call(step, state, noise)

    def initial_exploring_state(self, batch_size: int) -> Nest:
        """Returns the first state for `explore`."""
        return self.initial_state(batch_size)

    def memory_in(self, exploring_state: Nest) -> Nest:
        """Returns the part of `explore`'s state that is the state of `call`."""
        return exploring_state

    def follow_schedule(self, env_steps: Tensor, coefficients: Coefficients) -> None:
        """Sets how to explore after this many env steps."""

    def schedule_logs(self) -> Logs:
        """Returns whatever of that is worth logging."""
        return {}

    def to_env(self, action: Nest) -> Nest:
        """Turns sampled actions into members of the env's action space."""
        return self.action_layout.to_env(action)

    def from_env(self, action: Nest) -> Nest:
        """Undoes `to_env`, for actions that have not been clipped."""
        return self.action_layout.from_env(action)

    def extras_of(self, features: Nest, action_mask: Nest, state: Nest, action: Nest) -> Nest:
        """Returns the extras that `explore` would have, had it chosen this action."""
        return state

    def obstacle_to_travel(self) -> str | None:
        """Says why a simulator cannot run it. If one can, it has the next two methods."""
        return "It has inputs for its critic alone." if self._hidden else None

    def drawing(self) -> tuple[str, dict[str, keras.Variable]]:
        """Names the rule by which a simulator draws from `scores`, and the weights it needs."""
        raise NotImplementedError

    def own_perceptron(self) -> keras.Sequential | None:
        """Returns the network from the features to `scores`, unless it is the user's."""
        raise NotImplementedError

    def as_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Applies the linear map from that network's outputs to `scores`, along the last axis."""
        return outputs

    def serve(
        self, observation: Nest, state: Nest, action_mask: Nest, seed: Seed | None
    ) -> tuple[Nest, Nest]:
        """Acts for `exporters`, whose clients clear the state themselves."""
        return self.serve_with_scores(observation, state, action_mask, seed)[:2]

    def serve_with_scores(
        self, observation: Nest, state: Nest, action_mask: Nest, seed: Seed | None
    ) -> tuple[Nest, Nest, list[Tensor]]:
        """Also returns the floats that the action is chosen by."""
        step = self._served_step(observation, action_mask)
        noise = None if seed is None else self.noise(tf.size(step.first), seed)
        chosen = self.call(step, state, noise)
        return self.to_env(chosen.action), chosen.state, list(chosen.scores)

    def serve_logits(self, observation: Nest, state: Nest, action_mask: Nest) -> Tensor | None:
        """Returns the `[B, N]` logits that an action of one choice is drawn from, or else None."""
        action = self.spec.action
        if not isinstance(action, ArraySpec) or action.shape or self.action_layout.continuous_size:
            return None
        features, _ = self.features(self._served_step(observation, action_mask), state)
        logits = self.drawing_logits(features, action_mask)
        return tf.where(action_mask, logits, MASKED_LOGIT) if tf.is_tensor(action_mask) else logits

    def drawing_logits(self, features: Nest, action_mask: Nest) -> Tensor:
        """Returns the logits of `choose` with noise. Those of illegal choices do not matter."""
        return self.scores(features)

    @abc.abstractmethod
    def scores(self, features: Nest) -> Tensor:
        """Returns the `[B, N]` logits, values or means that an action is drawn from."""

    @abc.abstractmethod
    def action_parameters(
        self, features: Nest, action_mask: Nest, action: Nest
    ) -> tuple[Tensor, Tensor | None]:
        """Returns its preferences in terms that all kinds of policy share, for imitation.

        They are the `outputs` and the `log_std` of `ActionLayout.distribution`. `action` is laid
        out likewise, for heads that see earlier choices.
        """

    def features(self, step: TimeStep, state: Nest) -> tuple[Nest, Nest]:
        """Returns the features of a `[B]` step, and the state after it."""
        encoded = self._encode(step.observation, training=False)
        if self.memory is None:
            return encoded, state
        return self.memory(encoded, state_at(step, state))

    def unroll(
        self,
        steps: TimeStep,
        state: Nest,
        training: bool = False,
        real: Tensor | None = None,
        actions: Nest = (),
    ) -> tuple[Nest, Nest]:
        """Replays `[T, B]` steps. Returns features and the state after each, as `[T * B]` rows.

        A step that is not `real` is padding, and leaves the state as it was. Only a world model's
        memory needs the `actions` that were taken.
        """
        encoded = self._encode(merge_axes(steps.observation), training)
        memory = self.memory
        if memory is None:
            return encoded, ()

        def remember(state: Nest, row: tuple[Tensor, ...]) -> tuple[Nest, Nest]:
            output, after = memory(row[0], state_at(row[1], state))
            state = after if real is None else select(row[2], after, state)
            return state, (output, state)

        starts = steps._replace(observation=(), action_mask=())
        rows = split_axes(encoded, steps.first.shape[0]), starts, () if real is None else real
        return merge_axes(scan(remember, state, rows)[1])

    def example_step(self, batch_size: int) -> TimeStep:
        """Returns a legal step, for building and tracing."""
        observation = map_nest(
            lambda leaf: (
                tf.zeros((batch_size, *leaf.shape), leaf.dtype)
                if leaf.dtype.kind in "fb"
                else tf.broadcast_to(leaf.minimum.clip(0, leaf.maximum), (batch_size, *leaf.shape))
            ),
            self.env_spec.observation,
        )
        mask = map_nest(tf.logical_not, zeros(self.spec.action_mask, batch_size))
        return TimeStep(observation, mask, tf.ones((batch_size,), tf.bool))

    def example_transition(self, batch_size: int) -> Transition:
        """Returns `[B]` transitions as a collector records them, likewise."""
        step, state = self.example_step(batch_size), self.initial_exploring_state(batch_size)
        chosen = self.explore(step, state, self.noise(batch_size, make_seed(0)))
        flag, reward = step.first, tf.zeros(batch_size)
        return Transition(step, chosen.action, reward, flag, flag, step, chosen.extras, flag)

    def without_hidden(self, observation: Any) -> Any:
        """Returns the part of an observation that acting sees."""
        return without_keys(observation, self._hidden)

    @property
    def is_untrained(self) -> bool:
        """Cloning and distilling take none of an agent's own steps, but leave statistics."""
        return not (self.normalizer.count.numpy() or self.seen.rows)

    def keep_sample(self, steps: TimeStep, is_real: Tensor) -> None:
        """Adds some real steps to `seen`. `is_real` has their leading axes."""
        places = np.argwhere(is_real)
        count = min(len(places), ROWS)
        rows = tuple(places[np.arange(count) * len(places) // max(count, 1)].T)
        inputs = self.without_hidden(steps.observation), (), steps.action_mask
        leaves = input_specs(dataclasses.replace(self.spec, state=()))
        pairs = zip(leaves, tf.nest.flatten(inputs), strict=True)
        self.seen.add({name: np.asarray(x)[rows].astype(leaf.dtype) for (name, leaf), x in pairs})

    def set_weights(self, weights: list[Any]) -> None:
        """Also takes a list from format 1."""
        super().set_weights(completed(self, weights))

    def save_own_variables(self, store: Any) -> None:
        """The wrappers, sample and anchor belong with the weights, in every kind of file."""
        super().save_own_variables(store)
        notes: dict[str, Any] = {"wrappers": self.wrappers.to_json(), "seen": list(self.seen.rows)}
        if self.anchor:
            notes["anchor"] = self.anchor.start, len(self.anchor.weights)
            for index, weight in enumerate(self.anchor.weights):
                store[f"{_NOTES}_anchor_{index}"] = weight
        store[_NOTES] = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        for index, rows in enumerate(self.seen.rows.values()):
            store[f"{_NOTES}_{index}"] = rows

    def load_own_variables(self, store: Any) -> None:
        """Undoes `save_own_variables`. A file of the first format has weights alone."""
        keys = list(store.keys())
        super().load_own_variables({k: store[k] for k in keys if not k.startswith(_NOTES)})
        self.anchor = None
        if _NOTES in keys:
            notes = json.loads(np.asarray(store[_NOTES]).tobytes())
            self.wrappers = WrapperStack.from_json(notes["wrappers"])
            self.seen.rows = {
                name: np.array(store[f"{_NOTES}_{i}"]) for i, name in enumerate(notes["seen"])
            }
            if "anchor" in notes:
                start, count = notes["anchor"]
                weights = [np.array(store[f"{_NOTES}_anchor_{i}"]) for i in range(count)]
                self.anchor = Anchor(start, weights)

    def feature_layers(self) -> list[keras.Layer]:
        """Returns the layers with weights to learn on the way to the features."""
        return [x for x in (self.encoder, self.projection, self.memory) if x is not None]

    def user_encoder(self) -> keras.Layer | None:
        """Returns the encoder if it is the user's."""
        return None if isinstance(self.encoder, DefaultEncoder) else self.encoder

    def image_notes(self) -> list[str]:
        """Says how the default encoder reads each image."""
        if not isinstance(self.encoder, DefaultEncoder):
            return []
        return [
            f"`{name}` {leaf.shape} is read as a {layout}; `image_layout` overrides this."
            for name, leaf in named_leaves(self.spec.observation, "observation")
            if (layout := find_layout(leaf, self.encoder.image_layout))
        ]

    def _add_memory(self, settings: Any, maker: LayerMaker) -> Nest:
        """Makes the `projection` and the `memory`, and returns the spec of the state."""
        units = settings.recurrent_units
        self.projection = maker.dense(units, settings.activation)
        self.memory = Memory(settings.recurrent, units, maker, name="memory")
        return {name: ArraySpec((units,)) for name in self.memory.state_names}

    def _build_layers(self, heads: list[keras.Layer], use: Callable[[Nest, TimeStep], Any]) -> None:
        """Makes all weights. A trace finds layers that want raw input, or cannot be exported."""

        def run(step: TimeStep, state: Nest) -> None:
            features, _ = self.features(step, state)
            for head in heads:
                if not head.built:
                    head.build((None, features.shape[1]))
            use(features, step)

        # Eagerly first, since some layers keep tensors that they make while building.
        example = self.example_step(2), self.initial_state(2)
        run(*example)
        signature = map_nest(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), example)
        with recording_raw_readers(self) as readings:
            traced = tf.function(run, autograph=False).get_concrete_function(*signature)
        leaves = traced.graph.inputs[: len(tf.nest.flatten(self.env_spec.observation))]
        self.normalizer.leave_raw(raw_leaves(readings, leaves))
        self.built = True

    def _served_step(self, observation: Nest, action_mask: Nest) -> TimeStep:
        batch_size = tf.shape(tf.nest.flatten(observation)[0])[0]
        if self._hidden:
            unused = {key: self.env_spec.observation[key] for key in self._hidden}
            observation = {**observation, **zeros(unused, batch_size)}
        return TimeStep(observation, action_mask, tf.zeros((batch_size,), tf.bool))

    def _encode(self, observation: Nest, training: bool) -> Nest:
        encoded = self._read(observation, training)
        return encoded if self.projection is None else self.projection(encoded)

    def _read(self, observation: Nest, training: bool) -> Nest:
        encoded = self.without_hidden(self.normalizer(observation))
        if self.encoder is not None:
            encoded = call_layer("encoder", self.encoder, encoded, training)
            if not tf.is_tensor(encoded):
                raise ValueError(f"`encoder` must return one tensor. Received: {type(encoded)}")
            encoded = flatten_rows(tf.cast(encoded, tf.float32))
        return encoded


def seeded_actor(policy: Any, seed: int) -> Actor:
    """Returns what acts on NumPy values. Unlike an export, it draws from this seed."""
    draws = tf.Variable(np.int64(0), trainable=False)
    return live_actor(policy, lambda: derive(make_seed(seed, 2), draws.assign_add(1)))


def state_at(step: TimeStep, state: Nest) -> Nest:
    """Returns the memory that a step is taken with, given that after the step before."""
    return select(step.first, step.memory or map_nest(tf.zeros_like, state), state)


def zeros(spec: Nest, batch_size: int) -> Nest:
    """Returns a batch of zeros for a nest of specs."""
    return map_nest(lambda leaf: tf.zeros((batch_size, *leaf.shape), leaf.dtype), spec)
