"""Gives exports a checkpoint each, with TF-Agents' own loader, and notes what becomes of them.

The arguments are threes of an export, a checkpoint, and a file for the result.
"""

import sys

import numpy as np
from tf_agents.policies import policy_loader

for export, checkpoint, out in zip(*[iter(sys.argv[1:])] * 3, strict=True):
    policy, is_refused = policy_loader.load(export), False
    before = np.concatenate([variable.numpy().ravel() for variable in policy.variables()])
    try:
        policy.update_from_checkpoint(checkpoint)
    except Exception:  # Which one it is depends on the misfit.
        is_refused = True
    after = np.concatenate([variable.numpy().ravel() for variable in policy.variables()])
    np.savez(out, is_refused=is_refused, before=before, after=after)
