"""Keeping weights that have diverged out of every file."""

import keras
import numpy as np
import tensorflow as tf

from agents_tk.networks.inspection import UPDATING_LAYERS
from agents_tk.networks.normalization import ObservationNormalizer
from agents_tk.networks.reward_scaling import RewardScaler
from agents_tk.networks.stored import AddedWeights
from agents_tk.world_models import ReturnScale
from exporters.runtime.internals import all_layers

_STATISTICS = ObservationNormalizer, RewardScaler, AddedWeights, ReturnScale, *UPDATING_LAYERS


def require_finite(model: keras.Layer) -> None:
    """Raises if a weight is NaN, or if one that training changes is infinite."""
    statistics = [w for x in all_layers(model) if isinstance(x, _STATISTICS) for w in x.weights]
    slots = getattr(getattr(model, "optimizer", None), "variables", [])
    learned = set(map(id, [*model.trainable_weights, *statistics, *slots]))
    for weight in (*model.weights, *slots):
        if tf.as_dtype(weight.dtype).is_floating:
            value = np.asarray(weight.numpy())
            # An infinite constant may be a bound.
            if (~np.isfinite(value) if id(weight) in learned else np.isnan(value)).any():
                raise FloatingPointError(
                    f"Training has diverged: '{weight.path}' is not finite, and such weights are "
                    "not saved. Lower the learning rate, and go back to a checkpoint."
                )
