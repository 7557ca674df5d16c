"""Pythons, the conda toolchain and virtual environments."""
