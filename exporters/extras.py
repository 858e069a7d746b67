"""Saying that an optional extra is not installed."""

import contextlib
from collections.abc import Iterator


def install_command(extra: str) -> str:
    """Returns what a user types to get an extra."""
    return f'pip install "agents-tk[{extra}]"'


def missing_extra(extra: str, user: str = "This") -> ImportError:
    """Returns the error for whatever needs the extra."""
    return ImportError(f"{user} needs the `{extra}` extra: {install_command(extra)}")


@contextlib.contextmanager
def needing_extra(extra: str, user: str = "This") -> Iterator[None]:
    """Wraps the imports of an extra's packages."""
    try:
        yield
    except ImportError as error:
        raise missing_extra(extra, user) from error
