"""From a result to a running server."""
