"""Writing a Matplotlib figure."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exporters.extras import needing_extra
from exporters.formats.staging import replacing

SUFFIXES = (".png", ".svg", ".pdf")


@contextlib.contextmanager
def drawing(out: Path, width: float, height: float) -> Iterator[Any]:
    """Yields a figure of this size in inches, which is written if the block succeeds."""
    if out.suffix.lower() not in SUFFIXES:
        raise ValueError(f"The picture's name must end in one of {SUFFIXES}. Received: '{out}'")
    with needing_extra("plot"):
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    # A dollar sign in a name is no formula.
    with rc_context({"text.parse_math": False}), replacing(out) as scratch:
        yield (figure := Figure(figsize=(width, height), dpi=110, layout="constrained"))
        figure.savefig(scratch)
