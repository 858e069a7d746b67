"""From a network's outputs to distributions, and from their samples to an env's actions."""

import math

import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import derive, gumbel, normal
from agents_tk.core.specs import MAX_CATEGORIES, EnvSpec, action_range, choice_counts, is_real_bound
from agents_tk.core.tensors import flatten_rows, map_nest
from agents_tk.core.types import Nest, Seed, Tensor
from agents_tk.maths.distributions import Categorical, Distribution, Joint, Normal
from agents_tk.maths.propensities import Placement, gaussian_log_chance
from agents_tk.settings import AGENT_SETTINGS, CLASS_NAMES
from agents_tk.settings.logs import BanditSettings, IQLSettings
from exporters.formats.specs import ArraySpec, named_leaves
from exporters.formats.wrapper_stack import Affine
from exporters.runtime.info import Info
from exporters.runtime.interface import LOG_PROBABILITY, PROBABILITIES


class ActionLayout:
    """Lays the leaves of an action end to end, in flattening order.

    A discrete element takes a logit for each choice. A continuous element takes one mean.

    Attributes:
        size: How many outputs a network needs.
        continuous_size: How many of those are means.
        head_sizes: How many belong to each discrete element, and to each continuous leaf.
        is_mean: Which outputs are means.
        is_bounded: Which are the means of elements that have both bounds.
    """

    def __init__(self, spec: EnvSpec) -> None:
        self._structure = spec.action
        self._leaves = tf.nest.flatten(spec.action)
        self._counts = [choice_counts(leaf) for leaf in self._leaves]
        self._choices = [int(counts.sum()) for counts in self._counts]
        self._means = [
            0 if choices else math.prod(leaf.shape)
            for leaf, choices in zip(self._leaves, self._choices, strict=True)
        ]
        self.continuous_size = sum(self._means)
        self.size = sum(self._choices) + self.continuous_size
        pairs = zip(self._counts, self._means, strict=True)
        self.head_sizes = [size for counts, means in pairs for size in counts.tolist() or [means]]
        self.is_mean = np.repeat(np.array(self._means) > 0, np.add(self._choices, self._means))
        bounded = [
            np.broadcast_to(is_real_bound(x.minimum) & is_real_bound(x.maximum), x.shape).ravel()
            if means
            else np.zeros(choices, bool)
            for x, choices, means in zip(self._leaves, self._choices, self._means, strict=True)
        ]
        self.is_bounded = np.concatenate(bounded)

    def noise(self, batch_size: Tensor, seed: Seed) -> Tensor:
        """Draws `[B, size]` noise for `sample`: Gumbel for each logit, and normal for each mean."""
        parts = [
            (gumbel if choices else normal)((batch_size, choices + means), derive(seed, index))
            for index, (choices, means) in enumerate(zip(self._choices, self._means, strict=True))
        ]
        return tf.concat(parts, axis=1)

    def sample(self, outputs: Tensor, log_std: Tensor, mask: Nest, noise: Tensor) -> Nest:
        """Draws from `distribution`. Once noise has moved the outputs, the mode is a draw."""
        if self.continuous_size:
            places = np.maximum(self.is_mean.cumsum() - 1, 0)
            noise *= tf.where(self.is_mean, tf.gather(tf.exp(log_std), places, axis=-1), 1.0)
        return self.distribution(outputs + noise, log_std, mask).mode()

    def distribution(self, outputs: Tensor, log_std: Tensor, mask: Nest) -> Joint:
        """Reads `[B, size]` outputs. `mask` is `[B, choices]` or `()`.

        `log_std` is `[continuous_size]`, or has a row of those for each row.
        """
        parts: list[Distribution] = []
        choices_seen = means_seen = 0
        for counts, choices, means in zip(self._counts, self._choices, self._means, strict=True):
            start = choices_seen + means_seen
            own = outputs[:, start : start + choices + means]
            if means:
                parts.append(Normal(own, log_std[..., means_seen : means_seen + means]))
            elif tf.is_tensor(mask):
                parts.append(
                    Categorical.from_flat(own, counts, mask[:, choices_seen:][:, :choices])
                )
            else:
                parts.append(Categorical.from_flat(own, counts))
            choices_seen += choices
            means_seen += means
        return Joint(tf.nest.pack_sequence_as(self._structure, parts))

    def explain(
        self, outputs: Tensor, log_std: Tensor, mask: Nest, action: Nest, wrappers: Affine | None
    ) -> Info:
        """Returns the log-chance of what `to_env`, and then any `wrappers`, make of a `sample`.

        With discrete choices it also has their `[B, choices]` probabilities, laid out as a mask is.
        """
        parts = tf.nest.flatten(self.distribution(outputs, log_std, mask).parts)
        terms, probabilities, means, draws = [], [], [], []
        for part, leaf, counts in zip(parts, tf.nest.flatten(action), self._counts, strict=True):
            if not counts.size:
                means.append(part.mean)
                draws.append(leaf)
                continue
            chances = part.log_chances()
            terms.append(tf.reduce_sum(tf.gather(chances, leaf, batch_dims=2), 1))
            exists = np.flatnonzero(np.arange(counts.max()) < counts[:, None])
            probabilities.append(tf.gather(flatten_rows(tf.exp(chances)), exists, axis=1))
        if draws:
            given = tf.concat(draws, 1), tf.concat(means, 1), log_std
            terms.append(gaussian_log_chance(*given, self.placement(wrappers)))
        info = {LOG_PROBABILITY: tf.add_n(terms)}
        return info | ({PROBABILITIES: tf.concat(probabilities, 1)} if probabilities else {})

    def placement(self, wrappers: Affine | None) -> Placement:
        """Returns what `to_env`, and then any `wrappers`, do to the continuous elements."""
        columns = []
        for leaf, means in zip(self._leaves, self._means, strict=True):
            if means:
                center, scale = action_range(leaf)
                own = Affine(
                    0.0, scale, center, leaf.minimum.astype(float), leaf.maximum.astype(float)
                )
                own = own.then(wrappers) if wrappers else own
                parts = own.scale, own.offset, own.low, own.high, leaf.dtype.kind != "f"
                columns.append([np.broadcast_to(x, leaf.shape).ravel() for x in parts])
        return Placement(*map(np.concatenate, zip(*columns, strict=True)))

    def encode(self, action: Nest, limit: float = 3.0) -> Tensor:
        """Returns a sampled action as `[B, size]`: its choices one-hot, and the rest clipped."""
        parts = []
        for counts, leaf in zip(self._counts, tf.nest.flatten(action), strict=True):
            choices = [tf.one_hot(leaf[:, i], count) for i, count in enumerate(counts.tolist())]
            parts += choices or [tf.clip_by_value(leaf, -limit, limit)]
        return tf.concat(parts, axis=1)

    def within_bounds(self, values: Tensor) -> Tensor:
        """Clips `[B, size]` outputs or encoded actions wherever `to_env` would clip both ends."""
        return tf.where(self.is_bounded, tf.clip_by_value(values, -1.0, 1.0), values)

    def to_env(self, action: Nest) -> Nest:
        """Turns sampled actions into members of the env's action space."""
        return map_nest(_to_env, self._structure, action)

    def from_env(self, action: Nest) -> Nest:
        """Undoes `to_env`, for actions that have not been clipped."""
        return map_nest(_from_env, self._structure, action)

    def ranges(self) -> np.ndarray:
        """Returns the `[2, continuous_size]` centres and scales."""
        pairs = [
            [np.broadcast_to(x, leaf.shape).ravel() for x in action_range(leaf)]
            for leaf, means in zip(self._leaves, self._means, strict=True)
            if means
        ]
        return np.concatenate(pairs, axis=1, dtype=np.float32)

    def split(self, elements: Tensor) -> Nest:
        """Cuts `[B, N]`, all the elements of an action end to end, into its leaves."""
        sizes = [math.prod(leaf.shape) for leaf in self._leaves]
        parts = tf.split(elements, sizes, axis=1) if len(sizes) > 1 else [elements]
        return tf.nest.pack_sequence_as(self._structure, parts)


def require_servable(spec: EnvSpec, name: str, kind: str, is_logged: bool) -> None:
    """Raises unless an agent that serves this `kind` of action can act in the env."""
    obstacles = _obstacles(spec)
    if obstacles.get(kind):
        able = [
            CLASS_NAMES[key]
            for key, x in AGENT_SETTINGS.items()
            # Bandits and IQL suit only some problems, so they are no advice for an env.
            if obstacles.get(x.actions) == [] and not issubclass(x, BanditSettings | IQLSettings)
        ]
        fix = f"For this env, use {' or '.join(able)}."
        if is_logged:
            argument = "categorical" if kind == "discrete" else "numeric"
            fix = f"Name its column in `{argument}`, or use IQL."
        raise ValueError(
            f"{name} needs {kind} actions{' in a Box' if kind == 'bounded' else ''}, and "
            f"{obstacles[kind][0]}. {fix}"
        )


def _obstacles(spec: EnvSpec) -> dict[str, list[str]]:
    """Lists, for each kind of action, why the env's is not of that kind."""
    obstacles: dict[str, list[str]] = {"any": [], "discrete": [], "bounded": []}
    combinations = 1
    for name, leaf in named_leaves(spec.action, "action"):
        counts = choice_counts(leaf).tolist()
        combinations *= math.prod(counts)
        if counts:
            obstacles["bounded"].append(f"`{name}` is discrete ({leaf})")
            continue
        obstacles["discrete"].append(f"`{name}` is continuous ({leaf})")
        if not (is_real_bound(leaf.minimum) & is_real_bound(leaf.maximum)).all():
            obstacles["bounded"].append(f"`{name}` lacks a bound ({leaf})")
    if combinations > MAX_CATEGORIES:
        obstacles["discrete"].append(f"the action has over {MAX_CATEGORIES} combinations to value")
    return obstacles


def _to_env(spec: ArraySpec, sample: Tensor) -> Tensor:
    sample = tf.reshape(sample, (-1, *spec.shape))
    if sample.dtype.is_integer:
        return tf.cast(tf.cast(sample, tf.int64) + spec.minimum.astype(np.int64), spec.dtype)
    center, scale = action_range(spec)
    low, high = spec.minimum.astype(float), spec.maximum.astype(float)
    # LiteRT has no float64 arithmetic, so that is kept for integers and bounds that need it.
    with np.errstate(over="ignore"):
        is_exact = all((bound.astype(np.float32) == bound).all() for bound in (low, high))
    work = np.float32 if is_exact and spec.dtype.kind == "f" else np.float64
    value = tf.cast(sample, work) * work(scale) + work(center)
    if spec.dtype.kind != "f":
        value = tf.round(value)
    return tf.cast(tf.minimum(tf.maximum(value, work(low)), work(high)), spec.dtype)


def _from_env(spec: ArraySpec, value: Tensor) -> Tensor:
    if choice_counts(spec).size:
        return flatten_rows(tf.cast(value - spec.minimum, tf.int32))
    center, scale = (np.float32(x) for x in action_range(spec))
    return flatten_rows(tf.math.divide_no_nan(tf.cast(value, tf.float32) - center, scale))
