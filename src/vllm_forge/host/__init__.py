"""Read-only probes of this machine."""
