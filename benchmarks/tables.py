"""The time and the memory of `read_dataset`, each size and format in a process of its own.

Usage: python benchmarks/tables.py
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from agents_tk.datasets import from_tables  # noqa: F401  Importing is not what is measured.
from agents_tk.datasets.dataset import leaves
from agents_tk.datasets.reading import read_dataset

SIZES, REPEATS = (100_000, 1_000_000), 3


def table(rows):
    """Has 20 columns of floats, 3 of integers and 4 of categories, and then the decision's 3."""
    generator = np.random.default_rng(0)

    def names(stem, count):
        return pa.array([f"{stem}-{x}" for x in range(count)]).take(
            generator.integers(count, size=rows)
        )

    columns = {f"x{i}": generator.standard_normal(rows).round(6) for i in range(20)}
    columns |= {f"x{20 + i}": generator.integers(100, size=rows) for i in range(3)}
    columns |= {f"x{23 + i}": names("kind", 10**i * 5) for i in range(4)}
    decision = {
        "item": names("item", 50),
        "click": generator.integers(2, size=rows),
        "p": generator.uniform(0.01, 1, rows).round(6),
    }
    return pa.table(columns | decision)


def status(key):
    """Linux's figures of this process's memory, in bytes."""
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(key))
    return 1024 * int(line.split()[1])


def measure(path):
    before, started = status("VmRSS"), time.perf_counter()
    data = read_dataset(path, observation="x*", action="item", reward="click", propensity="p")
    seconds, steps = time.perf_counter() - started, data.steps
    size = sum(
        x.nbytes for x in (*leaves(steps.observation), steps.action, steps.reward, steps.propensity)
    )
    print(json.dumps([seconds, (status("VmHWM") - before) / 1e6, size / 1e6]))


def main():
    writers = {
        "csv": pa.csv.write_csv,
        "parquet": pa.parquet.write_table,
        "jsonl": lambda x, path: x.to_pandas().to_json(path, orient="records", lines=True),
    }
    print("| Format | Rows | Seconds | Peak MB | MB as arrays |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix, write in writers.items():
            for rows in SIZES:
                write(table(rows), path := Path(folder, f"log.{suffix}"))
                runs = [
                    json.loads(subprocess.check_output([sys.executable, __file__, path]))
                    for _ in range(REPEATS)
                ]
                seconds, peak, size = map(statistics.median, zip(*runs, strict=True))
                print(
                    f"| {suffix} | {rows:,} | {seconds:.2f} | {peak:.0f} | {size:.0f} |", flush=True
                )


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
