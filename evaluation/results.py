"""An evaluation's folder: `evaluation.json` holds protocols and measures, and `samples/` every response."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from .samples import Sample

SUMMARY = "evaluation.json"


@dataclass(frozen=True)
class Result:
    """One model on one benchmark."""

    model: str  # a name where one is known; the folder itself holds only positions and digests
    benchmark: str
    model_digest: str
    benchmark_digest: str
    protocol: dict[str, Any]
    measures: dict[str, Any]
    samples_file: Path

    @cached_property
    def samples(self) -> list[Sample]:
        import pyarrow.parquet as pq

        return [Sample(**row) for row in pq.read_table(self.samples_file).to_pylist()]

    @cached_property
    def _verdicts(self) -> list[Sample]:
        import pyarrow.parquet as pq

        columns = [field.name for field in fields(Sample) if field.name != "response"]
        return [Sample(response="", **row) for row in pq.read_table(self.samples_file, columns=columns).to_pylist()]


def verdicts_of(result: Result) -> list[Sample]:
    """The samples less their text, which for long reasoning runs to gigabytes."""
    return result._verdicts


def samples_file(folder: Path, model: int, benchmark: int) -> Path:
    return folder / "samples" / f"model-{model}.benchmark-{benchmark}.parquet"


def write_samples(samples: Sequence[Sample], file: Path, **more_columns: Sequence[Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = dict.fromkeys(("sample", "tokens", "vote", "prompt_tokens"), pa.int64())
    types |= {"mean_logprob": pa.float64(), "score": pa.float64(), "correct": pa.bool_()}
    columns = {
        field.name: pa.array([getattr(sample, field.name) for sample in samples], types.get(field.name, pa.string()))
        for field in fields(Sample)
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({**more_columns, **columns}), file, compression="zstd")


def write_summary(folder: Path, results: Sequence[dict[str, Any]]) -> None:
    """Each result has the positions and digests of its model and benchmark, a protocol and measures."""
    text = json.dumps({"results": results}, indent=1, allow_nan=False)
    (folder / SUMMARY).write_text(text + "\n", encoding="utf-8")


def read_results(folder: Path | str, models: Sequence[str] = (), benchmarks: Sequence[str] = ()) -> list[Result]:
    """The results in an evaluation's folder. `models` and `benchmarks` name them, in the order of the stage's lists."""
    folder = Path(folder)
    if not (folder / SUMMARY).is_file():
        raise InputError(f"{folder} holds no evaluation.", fix="Name the output of an `evaluate` stage, or of `eval`.")
    return [
        Result(
            model=str(models[row["model"]]) if models else f"model-{row['model']}",
            benchmark=str(benchmarks[row["benchmark"]]) if benchmarks else f"benchmark-{row['benchmark']}",
            model_digest=row["model_digest"],
            benchmark_digest=row["benchmark_digest"],
            protocol=row["protocol"],
            measures=row["measures"],
            samples_file=samples_file(folder, row["model"], row["benchmark"]),
        )
        for row in json.loads((folder / SUMMARY).read_bytes())["results"]
    ]
