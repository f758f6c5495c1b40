"""The workspace's secret, which makes surrogates and published row ids repeatable but opaque."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from explora._util.files import get_permission_mask
from explora.core.example import Example

_FEISTEL_ROUNDS = range(8)


class RedactionKey:
    """A workspace's `redaction.key`. The file is created when a value is first derived from it."""

    def __init__(self, workspace: Path) -> None:
        self.path = workspace / "redaction.key"

    def derive_bytes(self, message: str, length: int) -> bytes:
        """Return `length` pseudorandom bytes that depend only on the secret and `message`."""
        return hashlib.shake_256(self._secret + message.encode(errors="replace")).digest(length)

    def encrypt_digest(self, digest: str) -> str:
        """Return the published form of a row's id or key, which also has 16 hex digits.

        A plain hash of a row whose other text is known reveals a phone number by brute force.
        """
        return self._permute_digest(digest, _FEISTEL_ROUNDS)

    def list_id_forms(self, example_id: str) -> list[str]:
        """Return the ids by which a user may know a row: its own, and any in a prompt.json."""
        return [example_id, self.encrypt_digest(example_id)] if self._exists else [example_id]

    def deserialize_exemplar(self, data: Mapping[str, Any]) -> Example:
        """Return an exemplar of prompt.json with the `id` and `key` of its original row."""
        exemplar = Example.from_dict(data)
        if not (exemplar.is_redacted and self._exists):
            return exemplar
        example_id, key = (
            self._permute_digest(digest, reversed(_FEISTEL_ROUNDS))
            for digest in (exemplar.published_id, exemplar.published_key)
        )
        return replace(exemplar, id=example_id, key=key)

    def _permute_digest(self, digest: str, round_indices: Iterable[int]) -> str:
        """Apply a Feistel network, which the same rounds in reverse order invert."""
        left, right = int(digest[:8], 16), int(digest[8:], 16)
        for index in round_indices:
            left, right = right, left ^ int.from_bytes(self.derive_bytes(f"{index}:{right}", 4))
        return f"{right:08x}{left:08x}"

    @cached_property
    def _exists(self) -> bool:
        return self.path.exists()

    @cached_property
    def _secret(self) -> bytes:
        if self.path.exists() and (secret := self.path.read_bytes().strip()):
            return secret
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(0o666 & get_permission_mask(self.path.parent))
        with self.path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # Concurrent runs must agree on one secret.
            if not (secret := file.read().strip()):
                file.write(secret := secrets.token_hex(32).encode())
                file.flush()
                os.fsync(file.fileno())
        return secret
