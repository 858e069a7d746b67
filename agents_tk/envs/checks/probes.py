"""Short experiments on an env that runs in Python: its seeding, its actions and its arrays."""

import contextlib
import copy
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import env_checker, passive_env_checker
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import DelayObservation, FrameStackObservation

from agents_tk.envs.adapters import pools, py_environment
from agents_tk.envs.batches import copies, env_list
from agents_tk.envs.batches.batch import EnvBatch
from agents_tk.envs.checks.play import replay
from agents_tk.envs.source import EnvSource
from agents_tk.envs.wrapping.unwrapping import unwrap

_REPLAYED_STEPS, _WATCHED_STEPS = 100, 10
# These keep earlier observations as they were given.
_KEEPERS = FrameStackObservation, DelayObservation


def likely_mistakes(source: EnvSource, batch: EnvBatch, steps: int) -> Iterator[str]:
    """Yields a warning for each."""
    if _can_repeat(source):
        yield from _of_replays(source, batch, min(steps, _REPLAYED_STEPS))
    for layer in unwrap(source.env):
        if isinstance(layer, _KEEPERS) and _reuses_arrays(layer.env):
            yield (
                f"The env writes each observation into the same array, so the earlier ones that "
                f"{type(layer).__name__} keeps are overwritten. Return a copy."
            )
    if env := _own_gymnasium_env(source):
        if _fixes_its_seed(env):
            yield (
                "`reset` seeds the env with a fixed number, so all its copies play the same "
                "episodes. Call `super().reset(seed=seed)`."
            )
        yield from _gymnasium_says(env_checker.check_reset_options, env.unwrapped)


def remarks(source: EnvSource) -> Iterator[str]:
    """Yields a note for what other tools would mind, and `fit` does not."""
    if not (env := _own_gymnasium_env(source)):
        return
    if not isinstance(source.env, VectorEnv) and _reuses_arrays(env):
        yield (
            "The env writes each observation into the same array. Training copies it, but a "
            "wrapper that keeps earlier ones would not."
        )
    yield from _gymnasium_says(passive_env_checker.check_action_space, env.action_space)
    yield from _gymnasium_says(passive_env_checker.env_reset_passive_checker, env, seed=0)


def _can_repeat(source: EnvSource) -> bool:
    """Some envs are never given a seed, some say that they ignore it, and statistics move on."""
    env = source.env
    is_of_tf_agents = type(env.unwrapped).__module__ == py_environment.__name__
    if isinstance(env, VectorEnv) and (is_of_tf_agents or pools.is_envpool(env)):
        return False
    specs = [getattr(layer, "spec", None) for layer in unwrap(env)]
    is_excused = any(getattr(spec, "nondeterministic", False) for spec in specs)
    return not (is_excused or source.wrappers.moments())


def _of_replays(source: EnvSource, batch: EnvBatch, steps: int) -> Iterator[str]:
    first, again, other = (replay(batch, 1, action_seed, steps) for action_seed in (0, 0, 1))
    if (step := _first_difference(first, again)) is not None:
        causes: list[str] = []
        if env := _own_gymnasium_env(source):
            causes += _gymnasium_says(env_checker.check_reset_seed_determinism, env)
        yield " ".join(
            [
                f"The same seed and actions gave other results, by step {step + 1}, so no run can "
                "be repeated. Have `reset` use its `seed`, draw only from that generator, and "
                "carry nothing over from the episode before.",
                *causes,
            ]
        )
    elif steps == _REPLAYED_STEPS and _first_difference(first, other) is None:
        yield (
            f"Other actions gave the same observations and rewards for {steps} steps. Look at "
            "whether `step` uses its action."
        )


def _first_difference(one: list[list[np.ndarray]], other: list[list[np.ndarray]]) -> int | None:
    for step, pair in enumerate(zip(one, other, strict=True)):
        if not all(map(np.allclose, *pair)):
            return step
    return None


def _own_gymnasium_env(source: EnvSource) -> Any:
    """Returns the outermost single env, unless that is an adapter, or in another process."""
    # An EnvPool is of both classes.
    env: Any = next((x for x in unwrap(source.env) if not isinstance(x, VectorEnv)), None)
    return env if env is not None and copies.core(env) is env.unwrapped else None


def _fixes_its_seed(env: gymnasium.Env) -> bool:
    """Each draw moves the generator on, so only seeding it alike can repeat one."""
    draws = set()
    for seed in (1, 2):
        env.reset(seed=seed)
        draws.add(env.unwrapped.np_random.random())
    return len(draws) == 1


class _Keeping(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.kept: list[tuple[Any, Any]] = []

    def reset(self, **options: Any) -> Any:
        return self._keep(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._keep(self.env.step(action))

    def _keep(self, result: Any) -> Any:
        self.kept.append((result[0], copy.deepcopy(result[0])))
        return result


def _reuses_arrays(env: gymnasium.Env) -> bool:
    keeping = _Keeping(env)
    # Inside its wrappers, an env may have spaces that cannot be played.
    with contextlib.suppress(ValueError):
        replay(env_list.EnvList([keeping], env_list.read_spec(env)), 0, 0, _WATCHED_STEPS)
    return not all(env_checker.data_equivalence(*pair, exact=True) for pair in keeping.kept)


def _gymnasium_says(check: Callable[..., Any], *arguments: Any, **options: Any) -> list[str]:
    """Returns the warnings and the complaint of one of Gymnasium's own checks."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check(*arguments, **options)
            said = []
        except (AssertionError, gymnasium.error.Error) as error:
            said = [str(error)]
    return [f"Gymnasium's checker says: {plain(x)}" for x in [*(x.message for x in caught), *said]]


def plain(message: object) -> str:
    """Returns a warning's text on one line, without Gymnasium's colours."""
    return " ".join(re.sub(r"\x1b\[[\d;]*m|WARN: ", "", str(message)).split())
