"""A static package index of results."""
