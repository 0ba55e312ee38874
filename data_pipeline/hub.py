"""Data sets on the Hugging Face hub: a name becomes a commit at once, and files only when they are read.

`datasets` says which files make up a split. Our own readers open them, since its readers turn `007` into 7.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from ..core.errors import InputError
from ..infra.hub import Unreachable, is_unreachable
from ..infra.workspace import turn_telemetry_off

_TIMEOUT = 5  # seconds


@dataclass(frozen=True)
class HubData:
    repo: str
    subset: str | None = None
    split: str | None = None
    revision: str | None = None

    def commit(self) -> str:
        return _commit(self.repo, self.revision)

    def files(self) -> Iterator[Path]:
        """Downloaded one at a time, so that a `limit` spares the later shards."""
        commit = self.commit()
        from huggingface_hub import hf_hub_download

        try:
            for name in self._file_names(commit):
                file = Path(hf_hub_download(self.repo, name, repo_type="dataset", revision=commit))
                _ref_file(self.repo, self.revision).parent.mkdir(parents=True, exist_ok=True)
                _ref_file(self.repo, self.revision).write_text(commit)  # lets a run with no network find its key
                yield file
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The data set `{self.repo}` could not be fetched: {' '.join(str(error).split())[:400]}",
                fix="Check `subset` and the network. For a gated data set, accept its terms and set HF_TOKEN.",
            ) from error

    def _file_names(self, commit: str) -> list[str]:
        from datasets import load_dataset_builder

        by_split = load_dataset_builder(self.repo, self.subset, revision=commit).config.data_files or {}
        splits = {str(name): urls for name, urls in by_split.items()}
        split = self.split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise InputError(
                f"`{self.repo}` has no split `{split}`.", fix=f"Set `split` to one of: {', '.join(splits)}."
            )
        return [unquote(re.sub(r"^hf://datasets/[^@]+@[^/]+/", "", url)) for url in splits[split]]


@functools.lru_cache(maxsize=64)
def _commit(repo: str, revision: str | None) -> str:
    turn_telemetry_off()
    from huggingface_hub import HfApi, errors

    try:
        return HfApi().dataset_info(repo, revision=revision, timeout=_TIMEOUT).sha or ""
    except errors.RevisionNotFoundError:
        raise InputError(f"`{repo}` has no revision `{revision}`.", fix="Name a branch, tag or commit.") from None
    except Exception as error:
        if not is_unreachable(error):
            raise InputError(
                f"`{repo}` is neither a file nor a data set that the hub will give.",
                fix="Check the spelling. For a private data set, set HF_TOKEN.",
            ) from None
        if _ref_file(repo, revision).is_file():
            return _ref_file(repo, revision).read_text().strip()
        raise Unreachable(
            f"`{repo}` is not a file, and the hub did not give it ({type(error).__name__}).",
            fix="Check the network, and HF_TOKEN if it is gated. Or name a local file; "
            "a named benchmark is also looked for in the folder LONGTHINK_BENCHMARKS.",
        ) from None


def _ref_file(repo: str, revision: str | None) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "datasets--" + repo.replace("/", "--"), "refs", revision or "main")
