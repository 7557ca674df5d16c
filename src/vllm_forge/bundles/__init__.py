"""Bundles: all that a build needs, for a machine without a network."""
