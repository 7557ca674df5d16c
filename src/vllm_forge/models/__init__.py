"""A model: where it is, what it needs, and whether it fits."""
