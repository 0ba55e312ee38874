"""The command line: arguments in; tables, progress and JSON out."""

from .main import main

__all__ = ["main"]
