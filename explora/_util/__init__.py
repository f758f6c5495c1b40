"""Utilities with no knowledge of prompts: files, hashes, input guards, progress and sampling."""
