"""Acting through a server. Only gRPC imports TensorFlow, whose messages it is made of."""
