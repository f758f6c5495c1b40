"""The published versions of a prompt, and the state that one run leaves for the next."""
