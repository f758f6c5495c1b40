"""Prefect flows, one module for each. A flow defines only the order of its steps."""
