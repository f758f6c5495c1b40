"""Metrics that score answers, and statistics over the scores."""
