"""The data files that a path, a folder or a glob pattern stands for."""

import glob
import re
from pathlib import Path

from ..core.errors import InputError
from .storage import PROBLEMS_FILE

DATA_ENDING = re.compile(
    r"(\.(jsonl?|ndjson|csv|tsv|parquet|arrow|xlsx|txt|md))(\.(gz|bz2|xz|zst|zip))?$|\.(gz|zip)$", re.IGNORECASE
)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|sources|state|dataset_(infos?|dict))\.(md|txt|json)", re.IGNORECASE)
_SPLIT_NAMES = ("train", "test", "validation", "valid", "val", "dev")


def matching_paths(text: str, folder: Path) -> list[Path]:
    """The path itself if it exists, even where its name looks like a pattern."""
    try:
        path = folder / Path(text).expanduser()
        if path.exists():
            return [path]
    except (OSError, ValueError, RuntimeError):  # too long for a path, or a home folder that does not exist
        return []
    return [folder / name for name in sorted(glob.glob(str(Path(text).expanduser()), root_dir=folder, recursive=True))]


def local_files(text: str, folder: Path = Path(), split: str | None = None) -> list[Path]:
    if not (paths := matching_paths(text, folder)):
        raise InputError(f"There is no file {folder / text}.", fix="Check the path.")
    return [file for path in paths for file in (_files_in(path, split) if path.is_dir() else [path])]


def data_files(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.rglob("*")) if file.is_file() and DATA_ENDING.search(file.name))
    return [
        file
        for file in files
        if not _ABOUT_THE_DATA.fullmatch(file.name)
        and not any(part.startswith((".", "~$")) for part in file.relative_to(folder).parts)
    ]


def _files_in(folder: Path, split: str | None) -> list[Path]:
    if (folder / PROBLEMS_FILE).is_file():  # a stage's output, whose dropped rows lie beside the kept ones
        return [folder / PROBLEMS_FILE] if split is None else local_files(f"splits/{split}", folder)
    files = data_files(folder)

    def of_split(name: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(name)}(?![a-z])", re.IGNORECASE)
        return [file for file in files if word.search(file.relative_to(folder).as_posix())]

    if split is None and len(found := [name for name in _SPLIT_NAMES if of_split(name)]) > 1:
        raise InputError(
            f"This folder holds several splits: {', '.join(found)}.",
            place=str(folder),
            fix="Name one file, or choose with `split`, so that test problems do not end up in training.",
        )
    if not (chosen := files if split is None else of_split(split)):
        raise InputError(
            "This folder holds no data files" + (f" named for the split `{split}`." if split else "."),
            place=str(folder),
            fix="Use JSON Lines, JSON, CSV, Parquet, .xlsx or .txt.",
        )
    return chosen
