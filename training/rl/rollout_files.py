"""Rollouts as rows: stored with each reward term, and a few shown as training goes."""

from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .rollout import Rollout

_COLUMNS = {
    "step": pa.int32(),
    "group": pa.int32(),
    "problem_id": pa.string(),
    "question": pa.string(),
    "gold": pa.string(),
    "response": pa.string(),
    "answer": pa.string(),
    "correct": pa.bool_(),
    "reason": pa.string(),
    "finish": pa.string(),
    "tokens": pa.int32(),
    "first_version": pa.int32(),
    "last_version": pa.int32(),
    "trained": pa.bool_(),
    "advantage": pa.float64(),
    "reward": pa.float64(),
}


def rollout_rows(rollout: Rollout, step: int) -> list[dict[str, Any]]:
    """A response that did not train has a verdict, but no reward: judges and reward models are not asked about it."""
    trained = {id(response) for response in rollout.batch}
    return [
        {
            "step": step,
            "group": number,
            "problem_id": r.problem.id,
            "question": r.problem.question,
            "gold": r.problem.answer,
            "response": r.text,
            "answer": r.verdict and r.verdict.answer,
            "correct": r.verdict and r.verdict.correct,
            "reason": r.verdict and r.verdict.reason,
            "finish": r.finish,
            "tokens": len(r.token_ids),
            "first_version": r.versions[0],
            "last_version": r.versions[-1],
            "trained": id(r) in trained,
            "advantage": fmean(r.advantages) if r.advantages else None,
            "reward": r.reward if id(r) in trained else None,
            **{f"reward/{name}": value for name, value in r.reward_terms.items()},
        }
        for number, group in enumerate(rollout.finished)
        for r in group
    ]


def write_rollout(rows: list[dict[str, Any]], file: Path) -> None:
    terms = sorted({name for row in rows for name in row} - _COLUMNS.keys())
    schema = pa.schema([*_COLUMNS.items(), *((name, pa.float64()) for name in terms)])
    file.parent.mkdir(exist_ok=True)
    file.unlink(missing_ok=True)  # it may be a link into the stage that this one continues
    pq.write_table(pa.Table.from_pylist(rows, schema), file, compression="zstd")


def extremes(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The responses with the highest and the lowest reward, which is where a hack or a wrong verdict shows."""
    ranked = sorted((row for row in rows if row["trained"]), key=lambda row: row["reward"]) or rows
    return [ranked[-1], ranked[0]] if len(ranked) > 1 else ranked
