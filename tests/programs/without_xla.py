"""Runs `agents-tk` with no XLA, whose compiling is most of a short run."""

import agents_tk.cli

agents_tk.Agent.compile.__kwdefaults__["jit_compile"] = False
agents_tk.cli.main()
