"""Specs, arrays, and the files and folders of an export."""
