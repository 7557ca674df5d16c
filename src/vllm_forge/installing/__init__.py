"""A prefix: creating, repairing and upgrading it."""
