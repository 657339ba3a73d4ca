"""Independent seeds that are the same in every process."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A 63-bit seed from the text of the parts."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8]) >> 1
