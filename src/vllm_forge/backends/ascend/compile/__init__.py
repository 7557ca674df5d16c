"""Making the two wheels of an Ascend result."""
