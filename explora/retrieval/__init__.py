"""Exemplar selectors, and the embedders, indexes and classifier that rank exemplars."""
