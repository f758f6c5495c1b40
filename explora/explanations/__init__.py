"""Generating, optimizing and probing explanations, after the studies of Xi Ye et al."""
