"""The only path to a model: look up the cache, send the misses, store, meter and score."""
