"""Training, scoring and exporting a run."""

import dataclasses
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


def score(path: Path, env: str | None, **options: Any) -> dict[str, Any]:
    """Evaluates a run, an export or a `.keras` file, on Gymnasium's env rather than its twin."""
    run = RunFolder(path)
    if env is None:
        nearby = (RunFolder(folder) for folder in (path, *path.resolve().parents[:2]))
        owner = next((folder for folder in nearby if folder.record.is_file()), None)
        if owner is None:
            raise ValueError(f"'{path}' is not part of a run folder, so name the env with --env.")
        env = owner.env()
    if run.policy.is_dir():
        policy = exporters.load_policy(run.policy)
    elif path.is_file() or run.record.exists():
        policy = load_agent(path)
    else:
        policy = exporters.load_policy(path)
    return {"env": env, **evaluate(policy, find_factory(env, use_twin=False), verbose=0, **options)}


def export(path: Path, base: Path | None) -> str:
    """Exports the agent of a run or a `.keras` file, and returns the new version's path."""
    if base is None and path.is_file():
        raise ValueError("Name the folder to export to with --out.")
    return load_agent(path).export(base or RunFolder(path).policy)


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
