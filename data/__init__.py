"""The demo task, and configs for public datasets."""
