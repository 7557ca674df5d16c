"""The audit and the running checks of an Ascend result."""
