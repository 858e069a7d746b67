"""Whether an env is still as the last `fit` left it."""
