"""Finds the benchmark problem, if any, that a text contains.

A benchmark problem counts as contained when most of its tokens lie in runs that the text also has, and the text has
all its numbers. Measuring against the benchmark's length makes added instructions harmless. Wording that many of a
benchmark's problems share is its template, and counts for nothing.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from ..core.problem import Problem
from .wording import OPERATORS, asked_text, is_number, plain, shingles, squeezed, tokens

_RUN = 5  # tokens
_SHORT = 16  # below this many tokens one changed word makes another problem, so all of them have to match
_TEMPLATE_SHARE = 0.02
_DRAWING = re.compile(r"\[asy\].*?\[/asy\]", re.DOTALL)
_OPTIONS_OR_TESTS = re.compile(r"\n\nA\. |\nYour code should pass these tests:")

Shingle = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Wording:
    label: str
    words: list[str]
    own: frozenset[int]  # the positions outside the template
    numbers: Counter[str]


class BenchmarkIndex:
    def __init__(self, benchmarks: Sequence[Sequence[Problem]], overlap: float) -> None:
        self._overlap = overlap
        self._whole: dict[str, str] = {}
        self._tiny: dict[Shingle, list[_Wording]] = {}  # too short for a run, so found by their numbers
        self._wordings: list[_Wording] = []
        self._holders: dict[Shingle, list[int]] = {}
        self._fewest_hits: list[float] = []
        for number, problems in enumerate(benchmarks, 1):
            self._add(problems, f"test set {number}" if len(benchmarks) > 1 else "the test set")

    def find(self, text: str, words: list[str]) -> str | None:
        """Names the problem that is contained. `text` is squeezed, and `words` are its tokens."""
        if text in self._whole:
            return self._whole[text]
        numbers = tuple(filter(is_number, words))
        for wording in self._tiny.get(numbers, ()):
            if _stands_in(wording.words, words):
                return wording.label
        runs = set(shingles(words, _RUN))
        hits = Counter(chain.from_iterable(self._holders[run] for run in self._holders.keys() & runs))
        held = Counter(numbers)
        for index in sorted(index for index, count in hits.items() if count >= self._fewest_hits[index]):
            wording = self._wordings[index]
            if all(held[n] >= count for n, count in wording.numbers.items()) and self._holds(wording, words, runs):
                return wording.label
        return None

    def _holds(self, wording: _Wording, words: list[str], runs: set[Shingle]) -> bool:
        if len(wording.words) < _SHORT or not wording.own:
            return _stands_in(wording.words, words)
        starts = (start for start, run in enumerate(shingles(wording.words, _RUN)) if run in runs)
        covered = wording.own.intersection(chain.from_iterable(range(start, start + _RUN) for start in starts))
        return len(covered) >= self._overlap * len(wording.own)

    def _add(self, problems: Sequence[Problem], name: str) -> None:
        distinct = {asked_text(problem): problem for problem in reversed(problems)}
        words_of = {text: tokens(plain(text)) for text in distinct}
        spread = Counter(chain.from_iterable(set(shingles(words, _RUN)) for words in words_of.values()))
        for text, problem in reversed(distinct.items()):
            label = f"problem {problem.id} of {name}"
            self._whole.setdefault(squeezed(plain(text)), label)
            self._add_wording(words_of[text], label, spread, len(distinct))
            # A copy may lack the drawing, the options or the tests. What is left has to be enough to know it by.
            bare = _DRAWING.sub(" ", _OPTIONS_OR_TESTS.split(problem.spec.get("prompt") or text)[0])
            if bare != text and len(words := tokens(plain(bare))) >= (_SHORT if problem.verifier == "choice" else 8):
                self._add_wording(words, label, spread, len(distinct))

    def _add_wording(self, words: list[str], label: str, spread: Counter[Shingle], problems: int) -> None:
        runs = shingles(words, _RUN)

        def outside_runs_shared_by(share: float) -> frozenset[int]:
            starts = (start for start, run in enumerate(runs) if spread[run] >= max(3, share * problems))
            return frozenset(range(len(words))).difference(*(range(start, start + _RUN) for start in starts))

        own = outside_runs_shared_by(_TEMPLATE_SHARE)
        numbers = Counter(words[at] for at in outside_runs_shared_by(0.5) if is_number(words[at]))
        wording = _Wording(label, words, own, numbers)
        if not runs:
            if numbers:
                self._tiny.setdefault(tuple(filter(is_number, words)), []).append(wording)
            return
        telling = {run for start, run in enumerate(runs) if not own.isdisjoint(range(start, start + _RUN))}
        telling = telling or {min(runs, key=lambda run: spread[run])}
        for run in telling:
            self._holders.setdefault(run, []).append(len(self._wordings))
        self._wordings.append(wording)
        # A run covers five tokens at most, unless the problem repeats it.
        self._fewest_hits.append(self._overlap * len(own) / _RUN if len(set(runs)) == len(runs) else 1)


def _stands_in(part: list[str], words: list[str]) -> bool:
    """Whole and in order, and not as a piece of a longer formula, as `2+3` is of `2+3+4`."""

    def goes_on(edge: str, at: int) -> bool:
        return 0 <= at < len(words) and words[at] in OPERATORS and (len(edge) == 1 or is_number(edge))

    return any(
        words[start : start + len(part)] == part
        and not goes_on(part[0], start - 1)
        and not goes_on(part[-1], start + len(part))
        for start, word in enumerate(words)
        if word == part[0]
    )
