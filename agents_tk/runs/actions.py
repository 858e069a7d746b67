"""Training, scoring and exporting a run."""

import dataclasses
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import keras

import agents_tk
import exporters
from agents_tk.envs.registry import find_factory
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.presets import RunSettings
from agents_tk.settings import Settings
from agents_tk.training.evaluation import DEFAULT_EPISODES, evaluate
from agents_tk.training.progress import Verbosity
from exporters.conversion import require_format


def train(
    folder: RunFolder,
    env: str,
    agent_name: str,
    settings: Settings,
    run: RunSettings,
    verbose: Verbosity,
) -> str:
    """Trains a new agent into `folder`, and returns the path of its exported policy."""
    agent = getattr(agents_tk, agent_name.upper())(env, seed=run.seed, **vars(settings))
    record = {
        "agents_tk": agents_tk.__version__,
        "env": env,
        "agent": agent_name,
        "settings": vars(settings),
        "run": vars(dataclasses.replace(run, seed=agent.seed)),
    }
    callbacks = [_Annealing(settings.learning_rate)] if run.anneal_learning_rate else []
    callbacks += [
        keras.callbacks.CSVLogger(folder.log),
        keras.callbacks.TensorBoard(str(folder.tensorboard), write_graph=False),
        keras.callbacks.ModelCheckpoint(folder.agent),
    ]
    with folder.claimed(record), warnings.catch_warnings():
        # Here `epochs` is only a most.
        warnings.filterwarnings("ignore", message="`steps` makes only")
        agent.fit(
            env,
            run.steps,
            epochs=run.epochs,
            num_envs=run.num_envs,
            validation_env=env if run.validation_episodes else None,
            validation_episodes=run.validation_episodes or DEFAULT_EPISODES,
            callbacks=callbacks,
            verbose=verbose,
        )
        return agent.export(folder.policy)


class _Annealing(keras.callbacks.LearningRateScheduler):
    """Falls linearly over the number of epochs that `fit` settles on."""

    def __init__(self, start: float) -> None:
        super().__init__(lambda epoch, _: start * (1 - epoch / self.params["epochs"]))


def score(path: Path | str, env: str | None, **options: Any) -> dict[str, Any]:
    """Evaluates a run, an export, a `.keras` file or a URL, on Gymnasium's env and not its twin."""
    env = env or _env_of(path)
    if isinstance(path, str):
        policy = exporters.connect_policy(path)
    elif RunFolder(path).policy.is_dir():
        policy = exporters.load_policy(RunFolder(path).policy)
    else:
        policy = load_agent(path) if _holds_agent(path) else exporters.load_policy(path)
    return {"env": env, **evaluate(policy, find_factory(env, use_twin=False), verbose=0, **options)}


def export(path: Path, base: Path | None) -> str:
    """Exports the agent of a run or a `.keras` file, and returns the new version's path."""
    if base is None and path.is_file():
        raise ValueError("Name the folder to export to with --out.")
    return load_agent(path).export(base or RunFolder(path).policy)


def convert(path: Path, out: Path | None, format_name: str) -> str:
    """Converts the policy of a run, a `.keras` file or an export, and returns the file's path."""
    require_format(format_name)
    if out is None and not RunFolder(path).record.exists():
        raise ValueError("Name the file to write with --out.")
    with tempfile.TemporaryDirectory() as scratch:
        source = load_agent(path).export(scratch) if _holds_agent(path) else path
        return exporters.convert_policy(source, out or path, format_name)


def _holds_agent(path: Path) -> bool:
    return path.is_file() or RunFolder(path).record.exists()


def _env_of(path: Path | str) -> str:
    nearby = [] if isinstance(path, str) else [path, *path.resolve().parents[:2]]
    for run in map(RunFolder, nearby):
        if run.record.is_file():
            return run.env()
    raise ValueError(f"'{path}' is not part of a run folder, so name the env with --env.")


def load_agent(path: Path) -> Any:
    """Loads a `.keras` file, or the one in a run folder."""
    if (path / "saved_model.pb").exists():
        raise ValueError(f"'{path}' is already an export. Name its run folder or a .keras file.")
    if path.is_dir():
        path = RunFolder(path).agent
    if not path.exists():
        raise FileNotFoundError(f"'{path}' does not exist. Name a run folder or a .keras file.")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"'{path}' is cut short, or is not a .keras file. Use another copy.")
    try:
        agent = keras.saving.load_model(path)
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise ValueError(f"'{path}' is damaged ({error}). Use another copy.") from error
    if not hasattr(agent, "policy"):
        raise ValueError(f"'{path}' holds a Keras model, but not an agent.")
    return agent
