"""Returns, losses and distributions."""
