"""Writes a checkpoint for each kind of agent, with other weights than those of the seed 0."""

import sys
from pathlib import Path

import exporters
from tests.every_agent import KINDS, make

for kind in KINDS:
    saver = exporters.PolicySaver(make(kind, seed=1, hidden_units=[4, 4]).policy)
    saver.save_checkpoint(Path(sys.argv[1], kind))
