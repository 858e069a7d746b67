"""Choosing which versions of a base folder are served, while servers poll it."""
