"""How alike responses to one problem are, within a model and across models."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any

from .samples import Sample, by_problem, summarise
from .statistics import mean
from .text import words

if TYPE_CHECKING:
    import numpy as np

Similarities = Callable[[Sequence[str]], "np.ndarray"]  # texts in, the cosine of every pair out

MOST_SAMPLES = 8  # of a problem; a mean over pairs gains little from more


def word_similarities(texts: Sequence[str]) -> "np.ndarray":
    """Cosines between the texts' sets of word pairs."""
    import numpy as np
    from scipy.sparse import csr_array

    numbers: dict[tuple[str, str], int] = {}
    # The empty words at both ends give a one-word answer, and an empty one, something to compare.
    rows = [{numbers.setdefault(pair, len(numbers)) for pair in pairwise(["", *words(text), ""])} for text in texts]
    sizes = np.array([len(row) for row in rows])
    columns = [number for row in rows for number in row]
    matrix = csr_array((np.ones(len(columns)), columns, np.concatenate([[0], sizes.cumsum()])))
    return (matrix @ matrix.T).toarray() / np.sqrt(np.outer(sizes, sizes))


def diversity(models: Sequence[Sequence[Sample]], similarities: Similarities) -> list[dict[str, Any]]:
    """For each model's samples of one benchmark: its mean similarity to itself and to every other model."""
    problems: dict[str, list[tuple[int, Sample]]] = defaultdict(list)
    for model, samples in enumerate(models):
        for sample in samples:
            if sample.sample < MOST_SAMPLES and sample.finish != "skipped":
                problems[sample.problem].append((model, sample))

    scores: dict[tuple[int, int], list[tuple[Sample, float]]] = defaultdict(list)
    for rows in problems.values():
        if len(rows) < 2:
            continue
        cosines = similarities([sample.response for _, sample in rows]).clip(0, 1).round(6).tolist()
        places: dict[int, list[int]] = defaultdict(list)
        for place, (model, _) in enumerate(rows):
            places[model].append(place)
        for (a, first), (b, second) in product(places.items(), repeat=2):
            # Samples with one number share a seed, which would make two models look more alike than they are.
            pairs = [cosines[x][y] for x, y in product(first, second) if rows[x][1].sample != rows[y][1].sample]
            if pairs or a != b:
                scores[a, b].append((rows[0][1], mean(pairs) if pairs else cosines[first[0]][second[0]]))

    def similarity(a: int, b: int) -> dict[str, Any]:
        found = scores[a, b]
        return summarise([[sample] for sample, _ in found], [score for _, score in found], "similarity")

    return [
        {
            **similarity(a, a),
            "across": [{"model": b, **similarity(a, b)} for b in range(len(models)) if b != a],
        }
        for a in range(len(models))
    ]


def distinct_answers(samples: Sequence[Sample]) -> float:
    """The mean number of different final answers to a problem."""
    return mean([len({sample.vote for sample in group} - {None}) for group in by_problem(samples)])
