"""Keras layers that agents are built from."""
