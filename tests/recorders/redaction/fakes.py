"""Made-up secrets, joined at run time so that no scanner takes this file for a leak."""

from pathlib import Path

PASSWORD = "Tr0ub" + "4dor_x9"
OPAQUE = "9fQ2" + "zLm8" * 5
ADDRESS = "ada.byron" + "@" + "example.org"
API_KEY = "sk-" + "proj-" + "Ab3d" * 8
KEY_BODY = "MIIE" + "vQIBADANBgkq" * 5
PRIVATE_KEY = (
    "-----BEGIN RSA " + f"PRIVATE KEY-----\n{KEY_BODY}\n{KEY_BODY}==\n-----END RSA " + "PRIVATE KEY-----"
)


def bytes_of(store):
    """Of the store and of its journal."""
    found = b"".join(path.read_bytes() for path in Path().glob(f"{store}*") if path.is_file())
    assert found
    return found
