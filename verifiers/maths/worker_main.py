"""A worker process: reads a pair of answers from each line of stdin, and writes whether they are the same.

It loads sympy once and forks a child to do the work. The kernel ends that child when a comparison has used up its
CPU time, even in the middle of one huge multiplication, and the next child is ready within milliseconds.
"""

import contextlib
import json
import os
import resource
import signal
import sys

from .compare import same_answer
from .symbolic import SympyAlgebra, UnreadableGold, forbid_eval

_MEMORY_BYTES = 4 * 2**30


def _say(outcome: bool | str) -> None:
    os.write(1, json.dumps(outcome).encode() + b"\n")


def _compare(gold: str, answer: str) -> bool | str:
    try:
        return same_answer(gold, answer, SympyAlgebra())
    except UnreadableGold:
        return "unreadable gold answer"
    except MemoryError:
        return "memory limit"
    except Exception as error:
        return f"algebra failed: {type(error).__name__}"


def _serve() -> None:
    for line in sys.stdin.buffer:
        gold, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        outcome = _compare(gold, answer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        _say(outcome)


def main() -> None:
    forbid_eval()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with contextlib.suppress(ValueError, OSError):  # macOS refuses, and a lower limit may be in force
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    # The parser builds its tables on first use, which must not count against a response.
    if (outcome := _compare(r"\frac{\sqrt{2}}{2} + \sin(x)", r"\sin x + 2^{-1/2}")) is not True:
        sys.exit(f"sympy failed a known comparison: {outcome}")
    _say("ready")
    while True:
        if (child := os.fork()) == 0:
            with contextlib.suppress(BrokenPipeError):
                _serve()
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:  # stdin closed, so the parent is done or dead
            os._exit(0)
        _say("time limit" if status == -signal.SIGPROF else f"algebra failed: exit status {status}")


if __name__ == "__main__":
    main()
