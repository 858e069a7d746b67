"""The Open Bandit Pipeline's two estimates, from the arrays in an .npz file."""

import json
import sys

import numpy as np
from obp.ope import DoublyRobust, SelfNormalizedInverseProbabilityWeighting

estimators = {
    "doubly_robust": DoublyRobust(),
    "importance_weighting": SelfNormalizedInverseProbabilityWeighting(),
}
with np.load(sys.argv[1]) as file:
    print(json.dumps({name: x.estimate_policy_value(**file) for name, x in estimators.items()}))
