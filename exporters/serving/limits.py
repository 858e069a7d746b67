"""What the servers refuse, and how."""

import numpy as np
import tensorflow as tf

LARGEST_REQUEST = 32 * 2**20
# In numbers, of which a request's JSON can hold this many. Eight bytes of text count as one.
LARGEST_ANSWER = LARGEST_REQUEST // 2
DEEPEST_JSON = 32
_LONGEST_MESSAGE = 1000


def invalid(message: str) -> tf.errors.OpError:
    """Returns the error for a bad request, of the kind that a session raises for one."""
    return tf.errors.InvalidArgumentError(None, None, message)


def not_found(message: str) -> tf.errors.OpError:
    """Returns the error for a model or a version that is not being served."""
    return tf.errors.NotFoundError(None, None, message)


def cannot_listen(address: str) -> OSError:
    """Returns the error for a port that is taken."""
    return OSError(
        f"Cannot listen on {address}. Stop whatever uses that port, or choose another, or 0 for "
        "any free one."
    )


def message_of(error: tf.errors.OpError) -> str:
    """Returns an error's text. It may quote the request, and gRPC drops a long one."""
    return error.message[:_LONGEST_MESSAGE]


def size_of(array: np.ndarray) -> int:
    """Returns what an array counts for against `LARGEST_ANSWER`."""
    return array.size + (sum(map(len, array.flat)) // 8 if array.dtype.kind in "OS" else 0)
