"""The rules that only a compiled env must keep."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import make_seed
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest
from agents_tk.envs import figures
from agents_tk.envs.batches import tensor_infos
from agents_tk.envs.batches.auto_reset import AutoReset
from agents_tk.envs.batches.tensor_batch import TensorBatch
from agents_tk.envs.checks.play import InfoSurvey
from agents_tk.envs.figures import InfoKeys
from agents_tk.envs.game import Game, count_moves
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.envs.trial import BATCH_SIZE, random_action, try_out

_ROW_TRIAL_STEPS = 30


def checked_batch(env: TensorEnv, spec: EnvSpec, steps: int) -> tuple[TensorBatch, InfoSurvey]:
    """Tries the env eagerly, and raises at a fault. Returns a batch that XLA is to compile."""
    state = _check_purity(AutoReset(env, spec, BATCH_SIZE))
    try_out(env, min(steps, _ROW_TRIAL_STEPS))
    if isinstance(env, Game):
        _check_players(env, spec, state)
    keys = _numeric_keys(env.step_info(state))
    batch = TensorBatch(AutoReset(env, spec, BATCH_SIZE, keys), jit_compile=True)
    return batch, InfoSurvey(keys, BATCH_SIZE)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Wraps the play of such a batch."""
    try:
        yield
    except (tf.errors.OpError, TypeError, AttributeError, NotImplementedError) as error:
        raise ValueError(
            "The env runs eagerly but does not compile. Use only TensorFlow ops with fixed "
            f"shapes, and `tf.where` in place of `if`. The cause: {error}"
        ) from error


def _check_purity(batch: AutoReset) -> Nest:
    """Returns the state that it has reached."""
    seed, generator = tf.constant(make_seed(0)), np.random.default_rng(0)
    state, step = batch.reset(seed)
    _require_equal("reset", (state, step), batch.reset(seed))
    for _ in range(3):
        action = map_nest(tf.constant, random_action(batch.spec, step, generator))
        result = batch.step(state, action, seed)
        _require_equal("step", result, batch.step(state, action, seed))
        state, step = result[0], result[1].following_step
    return state


def _require_equal(method: str, first: Nest, second: Nest) -> None:
    pairs = zip(tf.nest.flatten(first), tf.nest.flatten(second), strict=True)
    if not all(np.array_equal(left, right, equal_nan=True) for left, right in pairs):
        raise ValueError(
            f"The env's `{method}` gave two results for the same arguments. Keep all that changes "
            "in the state, and draw with `tf.random.stateless_*` from the seed."
        )


def _check_players(game: Game, spec: EnvSpec, state: Nest) -> None:
    count_moves(spec)
    players = np.asarray(game.player(state))
    if players.shape != (BATCH_SIZE,) or not np.isin(players, (0, 1)).all():
        raise ValueError(f"`player` must give 0 or 1 for each game. Received: {players.tolist()}")


def _numeric_keys(info: Mapping[str, Nest]) -> InfoKeys | None:
    tensor_infos.read(info, InfoKeys(), BATCH_SIZE)
    keys = {}
    for key in figures.paths_in(info):
        with contextlib.suppress(ValueError):  # It is no fault until `info_keys` names it.
            tensor_infos.read(info, InfoKeys({key: "last"}), BATCH_SIZE)
            keys[key] = "last"
    return InfoKeys(keys) if keys else None
