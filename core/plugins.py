"""A user's own code, named in a recipe as `module:name` or `path/to/file.py:name`."""

import ast
import hashlib
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any, Self

from .errors import InputError
from .settings import SpecialText
from .syntax import syntax_tree


class Plugin(SpecialText):
    """A module beside the recipe wins over an installed one. The key holds the source, never the path."""

    @classmethod
    def parse(cls, text: str, folder: Path) -> Self:
        module, _, name = text.rpartition(":")
        if not module or not name.isidentifier():
            raise InputError(
                f"`{text}` does not name a function.", fix="Write `module:function` or `file.py:function`."
            )
        file = folder / (module if module.endswith(".py") else module.replace(".", "/") + ".py")
        plugin = cls(f"{file.resolve()}:{name}" if file.is_file() or module.endswith(".py") else text)
        source = plugin.file.read_text(encoding="utf-8")
        try:
            syntax_tree(source)
        except SyntaxError as error:
            raise InputError(f"{plugin.file}:{error.lineno}: {error.msg}.", fix="Correct that line.") from None
        # A search of the text, since importing the file may load torch and `plan` has to stay quick.
        if not re.search(rf"\b{name}\b|import \*", source):
            raise InputError(f"{plugin.file} does not define `{name}`.", fix="Check the name after the colon.")
        return plugin

    @property
    def name(self) -> str:
        return self.rpartition(":")[2]

    @property
    def file(self) -> Path:
        module = self.rpartition(":")[0]
        if module.endswith(".py"):
            origin = module if Path(module).is_file() else None
        else:
            try:
                spec = importlib.util.find_spec(module)
            except ImportError:
                spec = None
            origin = spec.origin if spec and spec.origin and spec.origin.endswith(".py") else None
        if origin is None:
            raise InputError(f"There is no Python source `{module}`.", fix="Put it beside the recipe, or install it.")
        return Path(origin)

    def source_files(self) -> list[Path]:
        """The file and the neighbouring files that it imports, since editing either changes what runs."""
        files = [self.file]
        for file in files:
            files.extend(path for path in _imported_files(file.read_bytes(), self.file.parent) if path not in files)
        return files

    def source_digest(self) -> str:
        digest = hashlib.sha256(self.name.encode())
        for file in self.source_files():
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()

    def load(self) -> Any:
        module_name = self.rpartition(":")[0]
        try:
            module = _import_file(self.file) if module_name.endswith(".py") else importlib.import_module(module_name)
            return getattr(module, self.name)
        except Exception as error:
            raise InputError(
                f"Loading `{self.name}` failed with {type(error).__name__}: {error}",
                place=str(self.file),
                fix="Run the file with Python to see the whole traceback.",
            ) from error


def _imported_files(source: bytes, folder: Path) -> list[Path]:
    modules: list[str] = []
    for node in ast.walk(syntax_tree(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            modules += [prefix.rstrip("."), *(prefix + alias.name for alias in node.names)]
    stems = [module.replace(".", "/") for module in dict.fromkeys(modules) if module]
    paths = [folder / (stem + ending) for stem in stems for ending in (".py", "/__init__.py")]
    return [path for path in paths if path.is_file()]


def _import_file(file: Path) -> Any:
    # Named by content, so that an edited file loads afresh and two recipes' `rewards.py` do not collide.
    source = file.read_bytes()
    name = f"longthink_plugin_{hashlib.sha256(bytes(file) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, file, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
