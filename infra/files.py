"""Writes that a kill cannot leave half done, and locks that it cannot leave held."""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Replaces the name and not the content, so another hard link to the old file keeps its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def last_lines(path: Path, count: int = 15) -> str:
    """The end of a log, for an error message."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 16_000))
        return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-count:])


def is_locked(path: Path) -> bool:
    """Whether a live process holds `path` through `hold_lock`. Two that only look do not disturb each other."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


@contextlib.contextmanager
def hold_lock(path: Path, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """The kernel frees it when its holder dies. `while_waiting` is called ten times a second, and may raise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                while_waiting()
                time.sleep(0.1)
        yield


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link where the file system allows, as it costs no disk. Only for files that nobody changes in place."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
