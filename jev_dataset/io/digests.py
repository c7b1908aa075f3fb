"""What identifies data: its content, and never its name or its time stamp."""

from collections.abc import Iterable

import xxhash

from .outputs import PathLike


def digest_of(parts: Iterable[bytes | memoryview]) -> str:
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def file_digest(path: PathLike) -> str:
    """Return the digest of a local file's bytes. A URL stands for itself, since one on the Hub names its commit."""
    if "://" in str(path):
        return digest_of([str(path).encode()])
    with open(path, "rb") as file:
        return digest_of(iter(lambda: file.read(1 << 20), b""))


def files_digest(paths: Iterable[PathLike]) -> str:
    return digest_of(file_digest(path).encode() for path in paths)
