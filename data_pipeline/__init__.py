"""Reading, cleaning and making problems. Nothing here loads torch."""

from .storage import read_problems, write_problems

__all__ = ["read_problems", "write_problems"]
