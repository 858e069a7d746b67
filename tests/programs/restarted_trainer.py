"""Writes a checkpoint for some kinds of agent, with other weights than those of the seed 0.

The arguments are a folder and the kinds.
"""

import sys
from pathlib import Path

import exporters
from tests.every_agent import make

for kind in sys.argv[2:]:
    saver = exporters.PolicySaver(make(kind, seed=1, hidden_units=[4, 4]).policy)
    saver.save_checkpoint(Path(sys.argv[1], kind))
