"""One setup trained with several seeds, and what their scores say together."""

import json
import math
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agents_tk.runs.children import Child, supervised
from exporters.formats.staging import replacing
from exporters.formats.versioned import StoredFormat

FORMAT = StoredFormat("summary", 1)
SUMMARY = "summary.json"
EPISODES, CONFIDENCE = 50, 0.95


def train_one(settings: Path, env: str, seed: int, flags: Sequence[str]) -> float:
    """Trains and scores a run in processes of their own, which give all their memory back."""
    folder = settings.with_name(f"seed-{seed}")
    own = f"--config={settings}", f"--seed={seed}", f"--out={folder}"
    _run("train", *own, *flags, capture="--quiet" in flags)
    # `evaluate` imports an env's module only if it is given one.
    options = [f"--env={env}", *(x for x in flags if x.startswith("--device="))]
    answer = _run(
        "evaluate", *options, "--episodes", str(EPISODES), "--json", "--", str(folder), capture=True
    )
    return json.loads(answer.splitlines()[-1])["episode_return"]


def summarize(root: Path, scores: Mapping[int, float]) -> dict[str, Any]:
    """Writes the summary, and returns it. The interval is Student's, for the mean over seeds."""
    values = list(scores.values())
    mean, error = statistics.mean(values), statistics.stdev(values) / math.sqrt(len(values))
    reach = student_quantile(len(values) - 1) * error
    summary = {
        **FORMAT.header(),
        "episodes": EPISODES,
        "episode_return": {str(seed): score for seed, score in scores.items()},
        "mean": mean,
        "median": statistics.median(values),
        "confidence": CONFIDENCE,
        "interval": [mean - reach, mean + reach],
    }
    with replacing(root / SUMMARY) as scratch:
        scratch.write_text(json.dumps(summary, indent=2) + "\n")
    return summary


def student_quantile(freedom: int) -> float:
    """Returns the t within ±t of which lies `CONFIDENCE` of the distribution."""
    # With t = √freedom · tan(angle), the angle's density goes as cos(angle) ** (freedom - 1).
    slices = 100_000
    masses = [math.cos((i + 0.5) / slices * math.pi / 2) ** (freedom - 1) for i in range(slices)]
    left, index = CONFIDENCE * sum(masses), 0
    while left > masses[index]:
        left, index = left - masses[index], index + 1
    return math.sqrt(freedom) * math.tan((index + left / masses[index]) / slices * math.pi / 2)


def _run(*arguments: str, capture: bool) -> str:
    children: list[Child] = []
    with tempfile.TemporaryFile("w+") as output:
        with supervised(children):
            children.append(Child(*arguments, stdout=output if capture else None))
            if status := children[0].wait():
                raise SystemExit(status)
        output.seek(0)
        return output.read()
