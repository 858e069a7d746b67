"""One setup trained with several seeds, and what their scores say together."""

import json
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agents_tk.core.intervals import CONFIDENCE, mean_interval
from agents_tk.datasets.columns import names_dataset
from agents_tk.runs.children import Child, supervised
from exporters.formats.staging import replacing
from exporters.formats.versioned import StoredFormat

FORMAT = StoredFormat("summary", 1)
SUMMARY = "summary.json"
EPISODES = 50


def train_one(settings: Path, env: str, seed: int, flags: Sequence[str]) -> float:
    """Trains and scores a run in processes of their own, which give all their memory back."""
    folder = settings.with_name(f"seed-{seed}")
    own = f"--config={settings}", f"--seed={seed}", f"--out={folder}"
    _run("train", *own, *flags, capture="--quiet" in flags)
    options = [*(x for x in flags if x.startswith("--device=")), "--json", "--", str(folder)]
    if names_dataset(env):
        return json.loads(_run("estimate", *options, env, capture=True).splitlines()[-1])["value"]
    # `evaluate` imports an env's module only if it is given one.
    answer = _run("evaluate", f"--env={env}", f"--episodes={EPISODES}", *options, capture=True)
    return json.loads(answer.splitlines()[-1])["episode_return"]


def summarize(root: Path, scores: Mapping[int, float]) -> dict[str, Any]:
    """Writes the summary, and returns it. The interval is Student's, for the mean over seeds."""
    values = list(scores.values())
    summary = {
        **FORMAT.header(),
        "episodes": EPISODES,
        "episode_return": {str(seed): score for seed, score in scores.items()},
        "mean": statistics.mean(values),
        "median": statistics.median(values),
        "confidence": CONFIDENCE,
        "interval": list(mean_interval(values)),
    }
    with replacing(root / SUMMARY) as scratch:
        scratch.write_text(json.dumps(summary, indent=2) + "\n")
    return summary


def _run(*arguments: str, capture: bool) -> str:
    children: list[Child] = []
    with tempfile.TemporaryFile("w+") as output:
        with supervised(children):
            children.append(Child(*arguments, stdout=output if capture else None))
            if status := children[0].wait():
                raise SystemExit(status)
        output.seek(0)
        return output.read()
