"""The plugin's releases, and the versions that go with each."""
