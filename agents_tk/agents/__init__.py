"""The algorithms, one in each file."""
