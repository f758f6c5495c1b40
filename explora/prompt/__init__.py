"""Prompts: the immutable value, its templates and inference strategies, and its file format.

An application imports this package through `explora.load`, so its imports must stay light.
"""
