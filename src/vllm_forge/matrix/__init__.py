"""What can be built, and what was asked for. Nothing here has side effects."""
