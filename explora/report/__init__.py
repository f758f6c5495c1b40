"""Presentation of results: in a terminal, in the Prefect UI, and as an HTML page."""
