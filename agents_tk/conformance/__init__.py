"""Checking that an algorithm learns, saves, resumes and exports as the built-in ones do."""
