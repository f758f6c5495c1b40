"""Engines run requests on local models and on OpenAI-compatible servers.

A heavy library is imported only by the engine that needs it.
"""
