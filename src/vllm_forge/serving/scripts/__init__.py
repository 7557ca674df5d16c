"""Programs that run with the Python of an installation. They import nothing of ours."""
