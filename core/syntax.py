"""Parses Python from any thread. On Python 3.11.7, two calls of `ast.parse` at once can raise SystemError."""

import ast
import threading

_PARSING = threading.Lock()


def syntax_tree(source: str | bytes) -> ast.Module:
    with _PARSING:
        return ast.parse(source)
