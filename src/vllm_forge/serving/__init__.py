"""From a model and a host to a running server, and the client that checks it."""
