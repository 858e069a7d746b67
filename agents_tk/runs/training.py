"""Training a run, from its start or from its newest checkpoint."""

import inspect
import warnings
from typing import Any

import keras

import agents_tk
from agents_tk import callbacks, schedules
from agents_tk.checkpoints import contents, folders
from agents_tk.control.session import TrainingSession
from agents_tk.external.opened import is_for_simulators
from agents_tk.policies.portable import PortablePolicy
from agents_tk.rules import suggestion
from agents_tk.runs.config_file import KIND, ScheduleTable
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import Recipe
from agents_tk.runs.run_log import RunLog
from agents_tk.settings import CLASS_NAMES
from agents_tk.specs import EnvSpec
from agents_tk.training.evaluation import DEFAULT_EPISODES
from agents_tk.training.progress import Verbosity
from agents_tk.types import Logs
from exporters import versions
from exporters.manifest import read_manifest
from exporters.specs import nests_from_json

_KINDS = {
    name.lower(): member
    for module in (keras.optimizers.schedules, schedules)
    for name, member in inspect.getmembers(module, inspect.isclass)
    if keras.optimizers.schedules.LearningRateSchedule in member.__mro__[1:] and name[0] != "_"
}


class _LastingTarget(callbacks.TargetReturn):
    """A run that has reached its target stays finished when it is resumed."""

    def __init__(self, target: float, monitor: str, checkpoints: Any) -> None:
        super().__init__(target, monitor=monitor)
        self._checkpoints = checkpoints

    def on_train_begin(self, logs: Logs | None = None) -> None:
        for row in self._checkpoints.metadata.get("log", [])[-1:]:
            self.on_epoch_end(row["epoch"], row)


def train(folder: RunFolder, recipe: Recipe, verbose: Verbosity, ray_address: str | None) -> str:
    """Trains in a folder that has been claimed, and returns the path of the exported policy."""
    agent, run = _make_agent(recipe, _saved_spec(folder, recipe)), recipe.run
    monitor = "val_episode_return" if run.validation_episodes else "episode_return"
    checkpoint = callbacks.Checkpoint(
        folder.checkpoints,
        keep=run.keep_checkpoints,
        monitor=monitor,
        every_seconds=run.checkpoint_seconds,
    )
    listeners: list[Any] = [checkpoint, RunLog(folder, checkpoint.manager)]
    if run.target_return is not None:
        listeners.append(_LastingTarget(run.target_return, monitor, checkpoint.manager))
    if run.time_budget:
        listeners.append(callbacks.TimeBudget(run.time_budget))
    with warnings.catch_warnings():
        # Here `epochs` is only a most.
        warnings.filterwarnings("ignore", message="`steps` makes only")
        TrainingSession(agent, export_base=folder.policy, run_folder=folder.root).fit(
            recipe.env,
            run.steps,
            epochs=run.epochs,
            num_envs=run.num_envs,
            validation_env=recipe.env if run.validation_episodes else None,
            validation_episodes=run.validation_episodes or DEFAULT_EPISODES,
            callbacks=listeners,
            verbose=verbose,
            workers=run.workers,
            ray_address=ray_address,
            max_lag=run.max_lag,
        )
    agent.save(folder.agent)
    # A finished run that is resumed has nothing new to publish.
    for newest in list(versions.numbered(folder.policy).values())[-1:]:
        if not agent.history.epoch and read_manifest(newest).get("env_steps") == agent.env_steps:
            return str(newest)
    return agent.export(folder.policy)


def require_trainable(recipe: Recipe, spec: EnvSpec, policy_formats: list[str]) -> None:
    """Raises unless the recipe's agent can train on such a simulator, and travel to it."""
    (agent := _make_agent(recipe, spec)).prepare(1)
    portable = PortablePolicy(agent.policy)
    portable.describe(portable.snapshot(), policy_formats, is_first=True)


def _saved_spec(folder: RunFolder, recipe: Recipe) -> EnvSpec | None:
    """A run that resumes on simulators must not take its spec from whichever comes first."""
    if not (is_for_simulators(recipe.env) and folder.has_checkpoint()):
        return None
    layout = contents.read_state(folders.find(folder.checkpoints))["layout"]
    return EnvSpec(**nests_from_json(layout["spaces"]))


def _make_agent(recipe: Recipe, spec: EnvSpec | None = None) -> Any:
    settings = {
        name: _schedule(name, value) if isinstance(value, ScheduleTable) else value
        for name, value in vars(recipe.settings).items()
    }
    if recipe.run.anneal_learning_rate and not callable(rate := settings["learning_rate"]):
        settings["learning_rate"] = schedules.Linear(rate, 0, recipe.run.steps)
    return getattr(agents_tk, CLASS_NAMES[recipe.agent])(
        spec or recipe.env, seed=recipe.run.seed, **settings
    )


def _schedule(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_schedule(name, item) for item in value]
    if not isinstance(value, dict):
        return value
    kind = str(value.get(KIND))
    if not (make := _KINDS.get(kind.lower().replace("_", "").replace("-", ""))):
        names = [member.__name__ for member in _KINDS.values()]
        raise ValueError(
            f"The schedule of `{name}` has the unknown kind {kind!r}.{suggestion(kind, names)} "
            f"The kinds are: {names}"
        )
    takes = list(inspect.signature(make).parameters)
    arguments = {
        key.replace("-", "_"): _schedule(name, value[key]) for key in value.keys() - {KIND}
    }
    for key in arguments.keys() - set(takes):
        raise ValueError(
            f"`{name}`: {kind} has no `{key}`.{suggestion(key, takes)} It takes {takes}"
        )
    try:
        return make(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The schedule of `{name}` cannot be made: {error}") from error
