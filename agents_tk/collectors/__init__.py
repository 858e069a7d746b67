"""Getting experience: all that differs between kinds of env."""
