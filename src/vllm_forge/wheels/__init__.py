"""Wheel metadata, repair and audit, and the result folder."""
