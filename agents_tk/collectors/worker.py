"""What runs in a Ray actor: a copy of the policy, and a player."""

import copy
import os
import random
import traceback
from collections.abc import Sequence

import gymnasium
import keras
import numpy as np
import tensorflow as tf

from agents_tk.collectors.base import PolicyOwner
from agents_tk.collectors.player import Player, Share
from agents_tk.collectors.ray_cluster import import_ray
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.randomness import make_seed
from agents_tk.core.tensors import own_function
from agents_tk.core.types import Rollout
from agents_tk.envs.options import WithOptions
from agents_tk.envs.source import EnvSource
from exporters.formats.wrapper_stack import WrapperStack
from exporters.runtime.internals import all_layers


def serialize_setup(agent: PolicyOwner, source: EnvSource, share: Share) -> bytes:
    """Returns all that a worker is made from, in the form in which Ray sends any function."""
    parts = [*all_layers(agent), *vars(agent.settings).values()]
    kinds = {type(x) for x in parts if hasattr(x, "get_config")}
    own = {x.__name__: x for x in kinds if not x.__module__.startswith(("keras.", "agents_tk."))}
    # The user's script may have registered the id.
    env = source.given
    name = env.env if isinstance(env, WithOptions) else env
    known = {
        key: x for key, x in gymnasium.registry.items() if isinstance(name, str) and key == name
    }
    try:
        objects = keras.saving.get_custom_objects() | own
        objects = {key: x for key, x in objects.items() if not key.startswith(KERAS_PACKAGE)}
        return import_ray().cloudpickle.dumps(
            (type(agent), agent.get_config(), objects, known, env, source.info_keys.given, share)
        )
    except Exception as error:  # Serialising has no base class of errors.
        raise ValueError(
            f"The agent or the env cannot be sent to workers: {error}. Each layer needs a "
            "`get_config`, and the env's function must make all that it uses."
        ) from error


class Worker:
    """It is set up by its first call, so that an env's error comes back as any other does."""

    def __init__(self, number: int, setup: bytes, seed: Sequence[int]) -> None:
        self._number, self._setup, self._seed = number, setup, seed
        self._player: Player | None = None
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_intra_op_parallelism_threads(1)

    def play(
        self, weights: Sequence[np.ndarray], wrappers: WrapperStack
    ) -> tuple[Rollout, WrapperStack]:
        """Returns a rollout of the policy with these weights, and its wrappers after that."""
        try:
            self._player = self._player or self._set_up(weights, wrappers)
            self._assign(weights)
            self._policy.wrappers = wrappers
            return self._player.play(), self._policy.wrappers
        except Exception as error:
            error.add_note(note := f"Raised in worker {self._number}:\n{traceback.format_exc()}")
            try:
                copy.deepcopy(error)
            except Exception:  # Nor could Ray make it again on the other side.
                raise RuntimeError(note) from None
            raise

    def close(self) -> None:
        """Closes the envs."""
        if self._player:
            self._source.__exit__()

    def _set_up(self, weights: Sequence[np.ndarray], wrappers: WrapperStack) -> Player:
        kind, config, objects, known, env, info_keys, share = import_ray().cloudpickle.loads(
            self._setup
        )
        gymnasium.registry.update(known)
        # For Lambda layers. The setup is code already.
        keras.config.enable_unsafe_deserialization()
        with keras.saving.custom_object_scope(objects):
            policy = kind.from_config(config).policy

        def assign(values: Sequence[np.ndarray]) -> None:
            for weight, value in zip(policy.weights, values, strict=True):
                weight.assign(value)

        # Before any trace, since some layers are traced with a snapshot of their weights.
        assign(weights)
        self._policy, policy.wrappers = policy, wrappers
        # Many envs draw from these, and not from their own generator.
        words = make_seed(*self._seed).view(np.uint32)
        random.seed(words.tobytes())
        np.random.seed(words)
        self._assign = own_function(assign)
        self._source = EnvSource(env, info_keys=info_keys)
        return Player(policy, self._source, share, self._seed)
