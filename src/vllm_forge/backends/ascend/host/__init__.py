"""CANN and the NPUs of this machine."""
