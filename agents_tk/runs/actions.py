"""Loading and exporting a run's policy."""

import contextlib
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

import exporters
from agents_tk.algorithms.agent import Agent
from agents_tk.algorithms.storage import require_imported
from agents_tk.checkpoints import contents, folders
from agents_tk.runs import best
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.plots import read_log
from agents_tk.training.consent import Consent
from agents_tk.training.provenance import last_score
from exporters.formats import versions
from exporters.formats.manifest import MANIFEST, metadata_record
from exporters.formats.versioned import DAMAGE, damaged, reading, require_intact
from exporters.runtime import inspection
from exporters.saving.conversion import require_format

Say = Callable[[str], None] | None


def export(
    path: Path,
    base: Path | None,
    simulations: int | None = None,
    metadata: dict[str, str] | None = None,
    say: Say = None,
    **consent: bool,
) -> str:
    """Exports the agent of a run or a `.keras` file, and returns the new version's path."""
    run = RunFolder.around(path)
    if base is None:
        if not run:
            raise ValueError("Name the folder to export to with --out.")
        base = run.policy
    # Only a name: an export travels, and the rest of a path may be private.
    notes = metadata_record(metadata) | {"source": (run.root if run else path).resolve().name}
    agent = _to_export(path, say)
    notes |= score(run, agent) if run else {}
    return publish(agent, base, notes, Consent(**consent), simulations or 0)


def publish(
    agent: Agent, base: Path, notes: dict[str, Any], consent: Consent, simulations: int = 0
) -> str:
    """Exports an agent, with a search of that size if it has one."""
    if hasattr(agent, "export_search"):
        return agent.export_search(base, notes, consent, simulations)
    if simulations:
        raise ValueError(f"{type(agent).__name__} has no search, so leave --simulations out.")
    return agent.export_version(base, notes, consent)


def best_of(run: RunFolder, last: Agent, say: Say = None) -> Agent:
    """Returns the run's agent that is to be exported, and says which that is."""
    checkpoint, reason = best.choose(run, int(last.env_steps.numpy()))
    if say and reason:
        say(reason)
    return contents.make_agent(checkpoint) if checkpoint else last


def score(run: RunFolder, agent: Agent) -> dict[str, Any]:
    """Returns what the run has logged of this agent, as a part of a manifest."""
    with contextlib.suppress(OSError, ValueError):
        steps, log = int(agent.env_steps.numpy()), read_log(run.log)
        row = {name: y for name, pairs in log.items() for x, y in pairs if x == steps}
        return last_score(row, steps)
    return {}


def _to_export(path: Path, say: Say = None) -> Agent:
    agent, run = load_agent(path), RunFolder(path)
    return best_of(run, agent, say) if run.record.is_file() else agent


def convert(path: Path, out: Path | None, format_name: str, say: Say = None, **consent: Any) -> str:
    """Converts the policy of a run, a `.keras` file or an export, and returns the file's path."""
    require_format(format_name)
    if out is None and not RunFolder(path).record.exists():
        raise ValueError("Name the file to write with --out.")
    with tempfile.TemporaryDirectory() as scratch:
        source = _to_export(path, say).export(scratch, **consent) if _holds_agent(path) else path
        return exporters.convert_policy(source, out or path, format_name)


def describe(path: Path) -> str:
    """Returns what `agents-tk inspect` prints of an export."""
    return _read_export(inspection.describe, path)


def _read_export(read: Callable[[Path], Any], path: Path) -> Any:
    try:
        return read(path)
    except (AttributeError, LookupError, TypeError) as error:
        # The other files are checked as they are read.
        if not (manifest := versions.find_version(path) / MANIFEST).exists():
            raise
        raise damaged(manifest, error, "Copy the version again, or export it again.") from error


def _holds_agent(path: Path) -> bool:
    return path.is_file() or RunFolder(path).record.exists() or _holds_checkpoints(path)


def _holds_checkpoints(path: Path) -> bool:
    return (path / folders.MANIFEST).exists() or bool(folders.listed(path))


def load_policy(path: Path) -> Any:
    """Loads a run's newest export, or else the export or the agent that is there."""
    if versions.numbered(RunFolder(path).policy):
        return _read_export(exporters.load_policy, RunFolder(path).policy)
    return _to_export(path) if _holds_agent(path) else _read_export(exporters.load_policy, path)


def load_agent(path: Path) -> Agent:
    """Loads a `.keras` file, a checkpoint, or the newest in a run folder or a folder of them."""
    if (path / "saved_model.pb").exists():
        raise ValueError(f"'{path}' is already an export. Name its run folder or a .keras file.")
    if _holds_checkpoints((run := RunFolder(path)).checkpoints):
        return _newest_agent(run)
    if _holds_checkpoints(path):
        return contents.make_agent(folders.find(path))
    return _load_file(run.agent if path.is_dir() else path)


def _newest_agent(run: RunFolder) -> Agent:
    """Either of a run's two copies may have found the disk full, or be damaged."""
    agents = []
    try:
        agents += [_load_file(run.agent)] if run.agent.exists() else []
    except ValueError as error:
        warnings.warn(f"{error} The checkpoints are tried instead.", stacklevel=2)
    try:
        agents.insert(0, contents.make_agent(folders.find(run.checkpoints)))
    except folders.AllDamaged:
        if not agents:
            raise
    return max(agents, key=lambda agent: agent.env_steps.numpy())


def _load_file(path: Path) -> Agent:
    if not path.exists():
        raise FileNotFoundError(f"'{path}' does not exist. Name a run folder or a .keras file.")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"'{path}' is cut short, or is not a .keras file. Use another copy.")
    with reading(path, "Use another copy.", Exception), zipfile.ZipFile(path) as archive:
        require_intact(archive)
    require_imported(path)
    try:
        agent = keras.saving.load_model(path)
    except (KeyError, OSError) as error:
        raise damaged(path, error, "Use another copy.") from error
    except DAMAGE as error:
        raise ValueError(f"'{path}' cannot be loaded: {error}") from error
    if not isinstance(agent, Agent):
        raise ValueError(f"'{path}' holds a Keras model, but not an agent.")
    return agent
