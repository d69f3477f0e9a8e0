"""The digest by which plans, networks and cache entries are known. It is quick to import."""

import hashlib


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
