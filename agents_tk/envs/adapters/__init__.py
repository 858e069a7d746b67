"""Other libraries' envs, with Gymnasium's interface."""
