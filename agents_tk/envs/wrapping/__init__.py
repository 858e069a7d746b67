"""Finding out what an env's wrappers do."""
