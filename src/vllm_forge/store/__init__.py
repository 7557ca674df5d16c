"""The cache, verified downloads and file locks."""
