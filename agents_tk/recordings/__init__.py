"""Whole episodes as arrays: recording, storing, reading and checking them."""
