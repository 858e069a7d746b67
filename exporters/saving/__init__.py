"""Writing an export, checking it, and converting it."""
