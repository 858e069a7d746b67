"""Plays recorded observations through an export as TF Serving would, with TensorFlow alone."""

import sys

import numpy as np
import tensorflow as tf

folder, recording, answers = sys.argv[1:]
steps = dict(np.load(recording))
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    signatures = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def

    def call(name, values):
        feeds = {tensor.name: values[key] for key, tensor in signatures[name].inputs.items()}
        return session.run({key: x.name for key, x in signatures[name].outputs.items()}, feeds)

    length, batch_size = next(iter(steps.values())).shape[:2]
    state = {
        key: np.zeros((batch_size, tensor.tensor_shape.dim[1].size))
        for key, tensor in signatures["serving_default"].inputs.items()
        if key.startswith("state/")
    }
    results = []
    for time in range(length):
        values = {key: column[time] for key, column in steps.items()} | state
        drawn = {f"drawn/{key}": x for key, x in call("sample", values).items()}
        results.append(call("serving_default", values) | drawn)
        state = {key: results[-1][key] for key in state}

assert not {"agents_tk", "exporters"} & sys.modules.keys()
np.savez(answers, **{key: [result[key] for result in results] for key in results[0]})
