"""The audit and the running checks of a CPU wheel."""
