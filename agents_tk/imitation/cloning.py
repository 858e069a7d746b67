"""Behaviour cloning: Keras's own `fit`, on the likelihood of demonstrated actions."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.algorithms.agent import Agent
from agents_tk.algorithms.preferences import distribution_of
from agents_tk.core.callback import FitCallback
from agents_tk.core.randomness import make_seed
from agents_tk.core.rules import COUNT, Rule
from agents_tk.core.tensors import map_nest, merge_axes, own_function, split_axes, weighted_mean
from agents_tk.core.types import Logs, Nest, Tensor, TimeStep
from agents_tk.datasets.conforming import conformed
from agents_tk.datasets.dataset import Dataset, rows_of
from agents_tk.imitation.agreement import agreement, agreement_names, require_agent
from agents_tk.imitation.pieces import Batch, Pieces
from agents_tk.networks.inspection import seed_random_layers
from agents_tk.networks.user_layers import penalties
from agents_tk.policies.exportable import Anchor
from agents_tk.recordings.demonstrations import Demonstration, read_demonstrations
from agents_tk.training.progress import Verbosity, resolve_verbosity
from exporters.formats.arrays import as_places
from exporters.runtime.internals import as_traced, outside_any_scope

_ROWS_FOR_STATISTICS = 4096


def imitate(
    agent: Agent,
    demonstrations: Any,
    *,
    epochs: int = 20,
    batch_size: int = 64,
    validation_split: float = 0.1,
    optimizer: keras.optimizers.Optimizer | str | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    verbose: Verbosity = "auto",
) -> keras.callbacks.History:
    """Trains an agent's policy to copy demonstrated actions. This is behaviour cloning.

    The agent is changed in place, and its critic is not trained. You can then export the agent,
    or go on with `agent.fit`. All the demonstrations are read into memory, and are checked before
    training starts. They may take any of these forms.

    - The path of a recording, or a list of paths.
    - An `atk.Dataset`.
    - A Minari dataset, its id, or a list of ids.
    - One episode, as `(observations, actions)`, as
      `(observations, actions, action_masks)`, or as a dict with those keys.
    - A list of such episodes.
    - A finite `tf.data.Dataset` of such episodes, or of single steps.

    Args:
        agent: Any agent except `atk.LinearBandit`. It must not have been built under a
            `tf.distribute` strategy. Its seed fixes the validation split and the order of batches.
        demonstrations: The steps to copy, in one of the forms above.
        epochs: The number of passes over the demonstrations.
        batch_size: The number of steps in each gradient update.
        validation_split: The fraction of the episodes to hold out, from 0 to 0.9. If there is only
            one episode, this fraction of its steps is held out, from the end.
        optimizer: A Keras optimizer or its name. The default is Adam with a learning rate of 0.001.
            The agent's own optimizer is not used.
        callbacks: A list of Keras callbacks. A callback that saves the model saves the agent.
            Callbacks that need env steps, such as `atk.callbacks.Checkpoint`, are refused.
        verbose: As in Keras: 0 is silent, 1 shows a progress bar, and 2 prints a line per epoch.

    Returns:
        A Keras `History`, with these metrics and a `val_` version of each.

        - `loss`: the negative log-likelihood of the demonstrated actions.
        - `accuracy`: for discrete actions, the fraction that the policy gets right.
        - `action_error`: for continuous actions, the mean absolute error, on a scale where the
          action's bounds are -1 and 1.

    Raises:
        ValueError: If the demonstrations do not fit the agent. The message names the episode and
            the field.

    Example:
        >>> observations = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
        >>> actions = (observations[:, 2] > 0).astype("int32")
        >>> agent = atk.PPO("CartPole-v1", seed=0)
        >>> history = atk.imitate(agent, (observations, actions), epochs=2, verbose=0)
        >>> sorted(history.history)
        ['accuracy', 'loss', 'val_accuracy', 'val_loss']
    """
    require_agent("agent", agent)
    epochs, batch_size = COUNT.check("epochs", epochs), COUNT.check("batch_size", batch_size)
    share = Rule(float, at_least=0, at_most=0.9).check("validation_split", validation_split)
    verbosity, listeners = resolve_verbosity(verbose), keras.tree.flatten(callbacks or [])
    for listener in listeners:
        if isinstance(listener, FitCallback):
            raise TypeError(
                f"{type(listener).__name__} needs an env's steps. Use Keras's callbacks here."
            )
    if isinstance(demonstrations, Dataset):
        episodes = _from_dataset(demonstrations, agent)
    else:
        episodes = read_demonstrations(demonstrations, agent.spec)
    longest = max(len(episode.steps.first) for episode in episodes)
    length = (
        min(vars(agent.settings)["sequence_length"], longest) if agent.settings.recurrent else 1
    )
    pieces = [Pieces(x, agent.policy, length) for x in _split(episodes, share, agent.seed) if x]
    size = min(max(1, batch_size // length), len(pieces[0]))
    training = pieces[0].batches(size, agent.seed)
    validation = [part.batches(size, None) for part in pieces[1:]]
    with outside_any_scope():
        cloner = _Cloner(agent, pieces[0].take(np.arange(1), size))
        cloner.compile(keras.optimizers.Adam(1e-3) if optimizer is None else optimizer)
        _prepare(agent, pieces[0].rows)
        if agent.settings.recurrent:
            listeners.insert(0, _MemoryRefresher([training, *validation], cloner))
        return cloner.fit(
            training,
            epochs=epochs,
            validation_data=validation[0] if validation else None,
            callbacks=listeners,
            shuffle=False,
            verbose=verbosity,
        )


class _Cloner(keras.Model):
    """Its weights are the policy's."""

    def __init__(self, agent: Agent, example: Batch) -> None:
        super().__init__(name=agent.name, autocast=False)
        self.policy, self._agent, self._example = agent.policy, lambda: agent, lambda: example
        names = "loss", *agreement_names(agent.policy)
        self.means = [keras.metrics.Mean(name, "float32") for name in names]
        self.built = True

    def compile(self, optimizer: Any) -> None:
        # A short, plain run gains less from XLA than compiling costs.
        super().compile(optimizer, run_eagerly=self._agent().run_eagerly, jit_compile=False)
        self.optimizer.build(self.trainable_variables)

    def make_train_function(self, force: bool = False) -> None:
        super().make_train_function(force)
        self.train_function: Any = as_traced()(self.train_function)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return list(self.means)

    def train_step(self, data: Nest) -> Logs:
        with tf.GradientTape() as tape:
            loss, logs = self._loss_and_logs(data, training=True)
            loss = self.optimizer.scale_loss(loss + penalties(self.policy))
        pairs = zip(
            tape.gradient(loss, self.trainable_variables), self.trainable_variables, strict=True
        )
        self.optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
        return logs

    def test_step(self, data: Nest) -> Logs:
        return self._loss_and_logs(data, training=False)[1]

    def replay(self, batch: Batch, training: bool = False) -> tuple[Nest, Nest]:
        """Returns the features of `[T * B]` rows, and the memory after each."""
        length = batch.weight.shape[0]
        taken = split_axes(self.policy.from_env(merge_axes(batch.actions)), length)
        return self.policy.unroll(batch.steps, batch.state, training, actions=taken)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self._agent().save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> None:
        self._agent().save_weights(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        self._agent().load_weights(*args, **kwargs)

    def _loss_and_logs(self, data: Nest, training: bool) -> tuple[Tensor, Logs]:
        batch = map_nest(
            lambda like, x: tf.ensure_shape(x, like.shape),
            example := self._example(),
            tf.nest.pack_sequence_as(example, tf.nest.flatten(data)),
        )
        mask, weight = merge_axes((batch.steps.action_mask, batch.weight))
        action = self.policy.action_layout.from_env(merge_axes(batch.actions))
        found = distribution_of(self.policy, self.replay(batch, training)[0], mask, action)
        rows = {"loss": -found.log_prob(action), **agreement(found, action)}
        for mean in self.means:
            mean.update_state(rows[mean.name], weight)
        return weighted_mean(rows["loss"], weight), {x.name: x.result() for x in self.means}


class _MemoryRefresher(keras.callbacks.Callback):
    """Brings the memory that each piece starts from up to date, before it is used."""

    def __init__(self, datasets: list[Any], cloner: _Cloner) -> None:
        super().__init__()

        def last_state(batch: Batch) -> Nest:
            return map_nest(lambda x: x[-batch.weight.shape[1] :], cloner.replay(batch)[1])

        self._datasets, self._last_state = datasets, own_function(last_state)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._refresh(self._datasets[0])

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._refresh(self._datasets[1])

    def _refresh(self, dataset: Any) -> None:
        dataset.pieces.refresh_memory(self._last_state, dataset.size)


def _from_dataset(data: Dataset, agent: Agent) -> list[Demonstration]:
    """Rows that stand alone are shuffled into one episode, unless the policy has a memory."""
    data, starts = conformed(data, agent.spec), data.episode_starts[1:]
    agent.train_state.env = agent.train_state.env.with_dataset(data, is_learnt=True)
    parts = (
        np.split(data.rows, starts)
        if data.has_episodes or agent.policy.spec.state
        else [np.random.default_rng(agent.seed).permutation(data.rows)]
    )
    steps = data.steps
    observation = map_nest(as_places, data.spec.observation, steps.observation)
    whole = Demonstration(TimeStep(observation, steps.action_mask, steps.first), steps.action)
    return [rows_of(whole, rows) for rows in parts]


def _split(episodes: list[Demonstration], share: float, seed: int) -> list[list[Demonstration]]:
    """Steps of one episode resemble each other, so whole episodes are held out if that can be."""
    count = len(episodes) if len(episodes) > 1 else len(episodes[0].steps.first)
    held = min(max(round(share * count), share > 0), count - 1)
    if len(episodes) > 1:
        order = np.random.default_rng(seed).permutation(count)
        return [[episodes[index] for index in part] for part in (order[held:], order[:held])]
    head = map_nest(lambda x: x[: count - held], episodes[0])
    return [[head], [map_nest(lambda x: x[count - held :], episodes[0])] * (held > 0)]


def _prepare(agent: Agent, rows: Demonstration) -> None:
    """Seeds random layers, and gives a new agent its statistics. A trained one keeps its own."""
    seed_random_layers(agent.policy, make_seed(agent.seed, 3))
    if not (normalizer := agent.policy.normalizer).count.numpy():
        for start in range(0, len(rows.steps.first), _ROWS_FOR_STATISTICS):
            part = map_nest(lambda x, i=start: x[i : i + _ROWS_FOR_STATISTICS], rows.steps)
            normalizer.update(part.observation, tf.ones(len(part.first)))
    is_real = np.ones(len(rows.steps.first), bool)
    agent.policy.keep_sample(rows.steps.observation, rows.steps.action_mask, is_real)
    agent.policy.anchor = Anchor()
    agent.follow_settings()
