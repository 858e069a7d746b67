"""An agent's whole state, as the files of a checkpoint."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from agents_tk.algorithms.agent import Agent
from agents_tk.algorithms.off_policy import OffPolicy
from agents_tk.algorithms.storage import require_imported, saved_settings
from agents_tk.core.rules import HOT, REBUILD, RECOMPILE
from agents_tk.envs.options import EnvRecord
from agents_tk.networks.stored import completed
from exporters.formats.specs import spec_to_json

AGENT, WEIGHTS, STATE, REPLAY = "agent.keras", "agent.weights.h5", "state.json", "replay"


def write(agent: Agent, folder: Path, notes: Mapping[str, Any]) -> None:
    """Writes the files. `notes` are more plain values for `state.json`."""
    try:
        agent.save(folder / AGENT)
    except (NotImplementedError, TypeError):
        # A user's layer has no config. The script that makes it can still resume.
        agent.save_weights(folder / WEIGHTS)
    agent.save_assets(folder)
    if replay := agent.buffer() if isinstance(agent, OffPolicy) else None:
        replay.save(folder / REPLAY)
    changed = {name: getattr(agent.settings, name) for name in sorted(agent.train_state.changed)}
    state = {
        "env_steps": int(agent.env_steps.numpy()),
        "seed": agent.seed,
        "layout": _layout(agent),
        "trainable": [weight.trainable for weight in agent.weights],
        "optimizer": _shapes(agent.optimizer.variables),
        "replay_envs": replay.num_envs if replay else None,
        "num_envs": agent.train_state.num_envs,
        "env": agent.env_notes,
        "first_checksums": getattr(agent, "first_checksums", None),
        "changed": keras.saving.serialize_keras_object(changed),
        "auto_settings": dict(agent.auto_settings),
        "logs": agent.train_state.log_state(),
        **notes,
    }
    (folder / STATE).write_text(json.dumps(state, default=_plain) + "\n")


def read_state(folder: Path) -> dict[str, Any]:
    """Returns the contents of `state.json`."""
    return json.loads((folder / STATE).read_bytes())


def make_agent(folder: Path) -> Agent:
    """Returns the checkpoint's agent, without its replay."""
    if not (folder / AGENT).exists():
        raise ValueError(
            f"The agent in '{folder}' is a Distiller, or a layer of it has no `get_config`. Make "
            "the agent yourself, and pass it to `load_checkpoint`."
        )
    require_imported(folder / AGENT)
    return keras.saving.load_model(folder / AGENT)


def restore(agent: Agent, folder: Path, goes_back: bool) -> None:
    """Puts a whole checkpoint into an agent that was made as the saved one was.

    An agent that `goes_back` in its own run also loses the settings that it has changed since.
    """
    state, layout = read_state(folder), json.loads(json.dumps(_layout(agent)))
    settings = saved_settings(path, agent.Settings) if (path := folder / AGENT).exists() else {}
    state["trainable"] = completed(agent, state["trainable"], lambda _: False)
    shapes = completed(agent, state["layout"]["networks"], lambda weight: list(weight.shape))
    for part, saved in (state["layout"] | {"networks": shapes}).items():
        if layout.get(part) != saved:
            raise _mismatch(folder, part, _other_shapes(agent, settings))
    if state["trainable"] != [weight.trainable for weight in agent.weights]:
        for weight, trainable in zip(agent.weights, state["trainable"], strict=True):
            weight.trainable = trainable
        agent.recompile()
    if state["optimizer"] != _shapes(agent.optimizer.variables):
        raise _mismatch(folder, "optimizer")
    # Before the weights, some of which these would set.
    if "auto_settings" in state:
        agent.take_choices(state["auto_settings"])
    else:
        agent.set_parameters(_earlier_defaults(agent, settings))
    undone = agent.train_state.changed if goes_back else {}
    agent.set_parameters(undone | keras.saving.deserialize_keras_object(state["changed"]))
    agent.__dict__["seed"] = state["seed"]
    agent.root_seed.assign(agent.seed)
    agent.train_state.num_envs = state.get("num_envs")
    if "env" in state:
        agent.train_state.env = EnvRecord.read(state["env"])
    if isinstance(agent, OffPolicy):
        agent.first_checksums = state.get("first_checksums") or agent.first_checksums
        if state["replay_envs"] and (replay := agent.buffer()):
            replay.clear()  # Or it would be regrouped, only to be overwritten.
        if state["replay_envs"] and (replay := agent.buffer(state["replay_envs"])):
            replay.load(folder / REPLAY)
    rates = agent.learning_rates()
    agent.load_as_saved(path if settings else folder / WEIGHTS)
    if isinstance(settings.get("learning_rate"), dict) and not callable(
        agent.settings.learning_rate
    ):
        agent.set_learning_rates(rates)  # The saved one is only where a schedule had come to.
    agent.load_assets(folder)
    agent.train_state.set_log_state(state["logs"])


def _plain(value: Any) -> Any:
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise TypeError(f"`metadata` takes numbers, text, lists and dicts. Received: {value!r}")
    return array.tolist()


def _layout(agent: Agent) -> dict[str, Any]:
    names = "activation", "frame_stack", "replay_capacity", "prioritized", "pixel_storage"
    return {
        "algorithm": type(agent).__name__,
        "spaces": spec_to_json(agent.spec),
        "networks": _shapes(agent.weights),
        **{name: getattr(agent.settings, name, None) for name in names},
    }


def _shapes(variables: list[keras.Variable]) -> list[list[int]]:
    return [list(variable.shape) for variable in variables]


def _earlier_defaults(agent: Agent, saved: Mapping[str, Any]) -> dict[str, Any]:
    """An earlier release's run keeps its values of the settings that the script leaves alone."""
    fields, now, classes = agent.settings.fields(), vars(agent.settings), agent.list_parameters()
    return {
        name: value
        for name, value in saved.items()
        if classes[name]["class"] in (HOT, RECOMPILE)
        and not isinstance(value, dict)
        and value != now[name] == agent.auto_settings.get(name, fields[name].default)
    }


def _other_shapes(agent: Agent, saved: Mapping[str, Any]) -> list[str]:
    """Lists the saved settings that only a new agent can have. Their defaults may have changed."""
    fields = agent.settings.fields()
    return [
        f"{name}={value!r}"
        for name, value in saved.items()
        if fields[name].metadata["change"] == REBUILD and value != getattr(agent.settings, name)
    ]


def _mismatch(folder: Path, part: str, settings: Sequence[str] = ()) -> ValueError:
    how = f", with {', '.join(settings)}" if settings else ""
    return ValueError(
        f"The agent in the checkpoint '{folder}' differs from this one in its {part}. Make this "
        f"agent as that one was made{how}, or use another folder."
    )
