"""Speed and memory, measured. docs/measurements.md has the commands and their results."""
