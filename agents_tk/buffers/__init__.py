"""Replay: storing transitions, and drawing windows of them."""
