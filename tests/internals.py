"""The little that tests cannot see or do through public members."""


def columns_of(buffer):
    return buffer._columns


def priorities_of(buffer):
    """Returns a prioritised buffer's sum tree."""
    return buffer._sampler._tree


def frames_of(column):
    """Returns the objects that hold a host column's frames, once for each row that uses them."""
    return [frame for row in column._rows for frame in row]


def hello_of(client):
    return client._hello


def set_hello(client, text):
    client._hello = text


def link_of(client):
    return client._link


def connections_to(simulators):
    """Counts them, with any that have not shown a token."""
    return len(simulators._server._guests)


def process_of(trainer):
    return trainer._process


def config_of(graph_session):
    return graph_session._session._config


def batches_of(tensorboard):
    return tensorboard._global_train_batch
