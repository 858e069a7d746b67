"""Several learners that train against one pool."""
