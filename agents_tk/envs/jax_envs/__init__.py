"""Envs that are written in JAX. Only `loading` and `bridge` can be imported without it."""
