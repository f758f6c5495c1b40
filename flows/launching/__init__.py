"""Launching flows and Prefect servers from outside a deployment."""
