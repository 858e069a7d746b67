"""TF Serving's REST and gRPC protocols: a small server, and clients."""
