"""A pool of sympy processes, started on first need and usable from any thread."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ...core.errors import StageError

_PAIRS_PER_WORKER = 50  # a start costs about as much as this many comparisons


class _Worker:
    def __init__(self) -> None:
        with tempfile.TemporaryFile() as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker_main"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env={**os.environ, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
            if self._read() != "ready":
                self.stop()
                log.seek(0)
                raise StageError(
                    f"The maths worker did not start: {log.read().decode(errors='replace').strip()[-500:]}",
                    fix="Check that `math-verify` and `sympy` are installed.",
                )

    def _read(self) -> bool | str | None:
        assert self.process.stdout
        line = self.process.stdout.readline()
        return json.loads(line) if line else None

    def compare(self, gold: str, answer: str, seconds: float) -> bool | str | None:
        """None if the process is gone."""
        assert self.process.stdin
        try:
            self.process.stdin.write(json.dumps([gold, answer, seconds]).encode() + b"\n")
        except BrokenPipeError:
            return None
        return self._read()

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        with self.process:  # closes the pipes and waits
            pass


class WorkerPool:
    def __init__(self, size: int, seconds: float) -> None:
        self._size = size
        self._seconds = seconds
        self._slots = threading.Semaphore(size)
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def compare(self, pairs: Sequence[tuple[str, str]]) -> list[bool | str]:
        """For each gold answer and answer: whether they are the same, or why that is not known."""
        threads = min(self._size, max(self._idle.qsize(), 1 + len(pairs) // _PAIRS_PER_WORKER), len(pairs))
        if threads <= 1:
            return [self._compare_one(pair) for pair in pairs]
        with ThreadPoolExecutor(threads) as executor:
            return list(executor.map(self._compare_one, pairs))

    def _compare_one(self, pair: tuple[str, str]) -> bool | str:
        with self._slots:
            for _ in range(2):  # an idle worker may have been killed from outside
                try:
                    worker = self._idle.get_nowait()
                except queue.Empty:
                    worker = _Worker()
                outcome = None
                try:
                    outcome = worker.compare(*pair, self._seconds)
                finally:
                    if outcome is None:
                        worker.stop()
                if outcome is not None:
                    self._idle.put(worker)
                    return outcome
        return "algebra failed: the worker died"

    def close(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._idle.get_nowait().stop()
