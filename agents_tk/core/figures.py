"""Writing a Matplotlib figure."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from exporters.extras import needing_extra
from exporters.formats.staging import replacing

SUFFIXES = (".png", ".svg", ".pdf")


def require_drawable(out: Path | None = None) -> None:
    """Raises unless there is Matplotlib, and a picture can have this name."""
    if out and out.suffix.lower() not in SUFFIXES:
        raise ValueError(f"The picture's name must end in one of {SUFFIXES}. Received: '{out}'")
    with needing_extra("plot"):
        importlib.import_module("matplotlib")


@contextlib.contextmanager
def drawing(out: Path | BinaryIO, width: float, height: float) -> Iterator[Any]:
    """Yields a figure of this size in inches, which is written if the block succeeds.

    A stream gets an SVG, whose text is left to a browser's fonts.
    """
    require_drawable(out if isinstance(out, Path) else None)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A dollar sign in a name is no formula.
    with rc_context({"text.parse_math": False}):
        yield (figure := Figure(figsize=(width, height), dpi=110, layout="constrained"))
        if isinstance(out, Path):
            with replacing(out) as scratch:
                figure.savefig(scratch)
            return
        with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(out, format="svg", metadata={"Date": None})
