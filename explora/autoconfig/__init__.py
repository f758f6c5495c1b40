"""Propose a config from a data file, and report where its column roles are ambiguous."""
