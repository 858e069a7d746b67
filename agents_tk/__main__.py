"""`python -m agents_tk` is the `agents-tk` command."""

from agents_tk.cli import main

main()
