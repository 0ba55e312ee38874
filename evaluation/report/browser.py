"""The samples that travel inside the page. A page has to fit in an email, so a large run sends a fair share."""

import json
from collections.abc import Sequence
from typing import Any

from ..results import Result, verdicts_of
from .scores import Board

BUDGET = 6_000_000  # characters of JSON
LONGEST_TEXT, LONGEST_NOTE = 20_000, 160
WANTED_PROBLEMS = 30  # of each board; to come near it, later samples of a problem are left out first
_CHARACTERS_PER_TOKEN, _OVERHEAD = 4, 60


def browsable(boards: Sequence[Board], budget: int = BUDGET) -> dict[str, Any]:
    sets = [_within(board, budget // len(boards)) for board in boards]
    return {
        "sets": sets,
        "stored": sum(len(verdicts_of(result)) for board in boards for result in board.results),
        "included": sum(len(problem["samples"]) for found in sets for problem in found["problems"]),
    }


def _within(board: Board, budget: int) -> dict[str, Any]:
    """Whole problems, with every model's samples, so that the models can be read side by side."""
    problems = {sample.problem: sample for sample in verdicts_of(board.results[0])}
    lengths = [min(_CHARACTERS_PER_TOKEN * result.measures["mean_tokens"], LONGEST_TEXT) for result in board.results]
    one_sample_each = sum(length + _OVERHEAD for length in lengths)
    each = max(int(budget / one_sample_each / min(WANTED_PROBLEMS, len(problems))), 1)
    guess = int(budget / one_sample_each / min(each, board.results[0].measures["samples"]))
    # The names are hashes, so their order is a draw that ignores the verdicts.
    drawn = sorted(problems)[: 2 * guess + 1]
    rows: dict[str, list[list[Any]]] = {name: [] for name in drawn}
    for model, result in enumerate(board.results):
        for name, row in _rows(result, drawn, each):
            rows[name].append([model, *row])

    kept = {}
    for name in drawn:
        about = problems[name]
        entry = {"id": about.problem_id, "question": _clip(about.question), "gold": about.gold, "samples": rows[name]}
        budget -= len(json.dumps(entry))
        if budget < 0 and kept:
            break
        kept[name] = entry
    return {
        "name": f"{board.benchmark} ({board.step.name})",
        "models": [result.model for result in board.results],
        "problems": [kept[name] for name in problems if name in kept],
    }


def _rows(result: Result, problems: list[str], each: int) -> list[tuple[str, list[Any]]]:
    import pyarrow.parquet as pq

    table = pq.read_table(result.samples_file, filters=[("problem", "in", problems), ("sample", "<", each)])
    return [(row["problem"], [row["correct"], row["finish"], row["tokens"], *_texts(row)]) for row in table.to_pylist()]


def _texts(row: dict[str, Any]) -> list[str | None]:
    notes = (row["answer"], row["reason"])
    short = [f"{note[:LONGEST_NOTE]}…" if note and len(note) > LONGEST_NOTE else note for note in notes]
    return [*short, _clip(row["response"])]


def _clip(text: str) -> str:
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[:half]}\n\n[{len(text) - 2 * half:,} characters are left out of this page]\n\n{text[-half:]}"
