"""Validating a run's policies, and choosing the one to export."""

import contextlib
import math
from pathlib import Path
from typing import Any, NamedTuple

from agents_tk.callbacks.checkpoint import Checkpoint
from agents_tk.checkpoints import contents, folders
from agents_tk.collectors.selfplay.arena import Arena
from agents_tk.core.types import Logs
from agents_tk.core.wording import number
from agents_tk.datasets.columns import names_dataset
from agents_tk.envs.adapters.petting_zoo import TurnBased
from agents_tk.envs.game import Game
from agents_tk.envs.options import with_options
from agents_tk.envs.source import EnvSource
from agents_tk.external.opened import is_address
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.plots import read_log
from agents_tk.runs.recipe import Recipe
from agents_tk.training.saving import InsideWarmUp

EPISODES = 10
# Unasked, validation stops for a while once it has taken this many steps for each of training's.
STEP_SHARE = 0.5
_RETURN, _IS_RANKED = "val_episode_return", "is_ranked"


class Choice(NamedTuple):
    """The best checkpoint, or None for the last policy, and a sentence that says why."""

    checkpoint: Path | None = None
    reason: str = ""


def is_validated_unasked(recipe: Recipe, spec: Any) -> bool:
    """An env of the user's that is made only once may be a robot, or hold a port or a licence."""
    run, env = recipe.run, recipe.env
    if run.validation_episodes is not None or run.monitor or names_dataset(env) or is_address(env):
        return False
    if ":" not in env:
        return True
    with EnvSource(with_options(env, recipe.env_options), spec) as source:
        return source.is_installed or not (source.has_own_count or run.num_envs == 1)


class RunCheckpoint(Checkpoint):
    """Keeps a run's checkpoints, and rations the validation that nobody has asked for."""

    def __init__(self, folder: RunFolder, recipe: Recipe, is_unasked: bool) -> None:
        run = self._run = recipe.run
        is_scored = run.is_validated or not names_dataset(recipe.env)
        monitor = _RETURN if is_unasked else run.monitored() if is_scored else run.monitor
        super().__init__(
            folder.checkpoints,
            keep=run.keep_checkpoints,
            monitor=monitor,
            mode=run.monitor_mode,
            every_seconds=run.checkpoint_seconds,
        )
        self._is_unasked, self._monitor = is_unasked, str(monitor)

    def allows_validation(self, logs: Logs) -> bool:
        if not self._is_unasked:
            return True
        if not logs["episode_length"]:  # Perhaps no episode ever ends.
            return False
        rows = self.manager.metadata.get("log", [])
        taken = EPISODES * sum(row.get("val_episode_length", 0) for row in rows)
        is_last = self.model.stop_training or logs["env_steps"] >= self._run.steps
        return is_last or taken <= STEP_SHARE * logs["env_steps"]

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        source = self.model.trainer.collector.source
        self.manager.metadata[_IS_RANKED] = self._monitor.startswith("val_") and _can_rank(source)
        logs = {_RETURN: math.nan} | logs if self._is_unasked else logs
        try:
            self.model.require_update()
        except InsideWarmUp:  # An untrained policy is never exported, so it cannot be the best.
            logs = logs | dict.fromkeys(logs.keys() & {self._monitor}, math.nan)
        super().on_epoch_end(epoch, logs)


def _can_rank(source: EnvSource) -> bool:
    """An estimate from a log is too rough, and a game's opponent is random, or the policy."""
    env = getattr(source.env, "unwrapped", source.env)
    return not (source.is_logged or isinstance(env, Game | Arena | TurnBased))


def choose(run: RunFolder, env_steps: int) -> Choice:
    """Sets the best checkpoint against the policy after `env_steps`."""
    if not (folder := folders.first_whole(folders.listed(run.checkpoints / folders.BEST))):
        return Choice()
    state, last = contents.read_state(folder), None
    (monitor, mode), best = state["monitor"], state["score"]
    with contextlib.suppress(OSError, ValueError):
        last = dict(map(tuple, read_log(run.log).get(monitor, ()))).get(env_steps)
    if not state["metadata"].get(_IS_RANKED) or run.recipe().run.export == "last":
        return Choice()
    if last is not None and (last >= best if mode == "max" else last <= best):
        return Choice(None, f"The last policy is the best, with a {monitor} of {number(last)}.")
    other = "was not validated" if last is None else f"has {number(last)}"
    return Choice(
        folder,
        f"The best policy is that after {state['env_steps']:,} steps, with a {monitor} of "
        f"{number(best)}. The last, after {env_steps:,}, {other}.",
    )
