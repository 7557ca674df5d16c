"""Task signatures and terminal output."""
