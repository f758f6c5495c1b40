"""Content hashes, the source of every id and cache key."""

import hashlib
import json

_encode_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def compute_digest(*parts: object, length: int = 16) -> str:
    """Return the first `length` hex digits of the SHA-256 of `parts`, encoded as canonical JSON.

    Unlike `hash`, the result is the same in every process.
    """
    return hashlib.sha256(_encode_canonical_json(parts).encode()).hexdigest()[:length]
