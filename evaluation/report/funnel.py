"""The data funnel: how many rows each stage kept, and why the others went. Counted in the artifacts themselves."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.artifact import DROPPED_FILE, PROBLEMS_FILE, SPLITS
from .steps import Step


@dataclass(frozen=True)
class Tally:
    step: Step
    kept: int
    dropped: dict[str, int]  # by reason, commonest first
    splits: dict[str, int]

    @property
    def total(self) -> int:
        return self.kept + sum(self.dropped.values())


def funnel(steps: Sequence[Step]) -> list[Tally]:
    return [_tally(step, step.folder) for step in steps if step.folder and (step.folder / PROBLEMS_FILE).is_file()]


def _tally(step: Step, folder: Path) -> Tally:
    import pyarrow.parquet as pq

    reasons: Counter[str] = Counter()
    if (folder / DROPPED_FILE).is_file():
        reasons.update(pq.read_table(folder / DROPPED_FILE, columns=["reason"])["reason"].to_pylist())
    files = sorted(folder.glob(f"{SPLITS}/*/{PROBLEMS_FILE}"))
    splits = {file.parent.name: pq.read_metadata(file).num_rows for file in files}
    kept = sum(splits.values()) or pq.read_metadata(folder / PROBLEMS_FILE).num_rows
    return Tally(step, kept, dict(reasons.most_common()), splits)
