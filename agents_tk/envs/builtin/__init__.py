"""The compiled envs and games that come with the package."""
