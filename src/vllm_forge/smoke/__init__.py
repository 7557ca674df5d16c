"""The checks, and the scripts that run inside the tested environment."""
