"""Erasure of training rows from everything that a workspace stores."""
