"""Get, unpack and patch a source tree."""
