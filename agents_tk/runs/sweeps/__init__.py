"""Searching for the best settings, with a run for each trial."""
