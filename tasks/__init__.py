"""Prefect tasks: thin wrappers that add caching and reporting to the steps of a flow."""
