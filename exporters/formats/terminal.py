"""Showing stored text to a person."""


def printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return text if text.isprintable() else ascii(text)
