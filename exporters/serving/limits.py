"""What the embedded server refuses, and how."""

import tensorflow as tf

LARGEST_REQUEST = 32 * 2**20
DEEPEST_JSON = 32
_LONGEST_MESSAGE = 1000


def invalid(message: str) -> tf.errors.OpError:
    """Returns the error for a bad request, of the kind that a session raises for one."""
    return tf.errors.InvalidArgumentError(None, None, message)


def not_found(message: str) -> tf.errors.OpError:
    """Returns the error for a model or a version that is not being served."""
    return tf.errors.NotFoundError(None, None, message)


def message_of(error: tf.errors.OpError) -> str:
    """Returns an error's text. It may quote the request, and gRPC drops a long one."""
    return error.message[:_LONGEST_MESSAGE]
