"""The types that every package shares: examples, requests, errors and results."""
