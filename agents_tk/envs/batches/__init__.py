"""Batches of envs that reset themselves, with every value checked."""
