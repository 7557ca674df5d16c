"""One module per job beyond the build."""
