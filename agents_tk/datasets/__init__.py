"""Logged decisions as arrays: reading them, and fitting them to a policy's spec."""
