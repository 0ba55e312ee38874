"""A reward that differs within every group, so that no trainer can skip one."""

import zlib
from typing import Any


def of_text(problem: Any, response: str, verdict: Any) -> float:
    return zlib.crc32(response.encode()) / 2**32


OURS = {"custom": {"varying": f"{__file__}:of_text"}}
