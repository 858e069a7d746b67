"""The trainer's side of the simulators that act by themselves."""
