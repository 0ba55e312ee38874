"""Digests of values, files and folders."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

from .files import write_atomically

_WORTH_REMEMBERING = 1 << 20  # bytes; a smaller file is hashed faster than its memo is read
_CLOCK_TICK_NS = 2_000_000_000  # the coarsest time stamps in use


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileHashes:
    """Remembers the hashes of large files, so that `plan` does not read a model's weights every time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def file(self, path: Path) -> str:
        stat = path.stat()
        if stat.st_size < _WORTH_REMEMBERING:
            return hash_file(path)
        memo, signature = self._folder / digest_of(str(path.resolve())), _signature(stat)
        with contextlib.suppress(OSError, ValueError):
            remembered_signature, digest = json.loads(memo.read_bytes())
            if remembered_signature == signature:
                return digest
        # A file written within the last tick could be written again without its time stamps moving.
        settled = time.time_ns() - max(stat.st_mtime_ns, stat.st_ctime_ns) > _CLOCK_TICK_NS
        digest = hash_file(path)
        if settled and _signature(path.stat()) == signature:
            with contextlib.suppress(OSError):  # a read-only workspace only costs time
                write_atomically(memo, json.dumps([signature, digest]))
        return digest

    def content(self, path: Path) -> str:
        """Of a file, or of the names and bytes of a folder's visible files."""
        if not path.is_dir():
            return self.file(path)
        return digest_of({file.relative_to(path).as_posix(): self.file(file) for file in visible_files(path)})


def visible_files(top: Path) -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name != "__pycache__"]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return [file for file in files if file.is_file()]


def _signature(stat: os.stat_result) -> list[int]:
    # Unlike the modification time, the change time cannot be put back by `touch -r`, `cp -p` or `rsync`.
    return [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
