"""New problems in place of generated ones, from the same generators."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from ..core.problem import Problem
from ..core.seeds import derive_seed
from .generated import Generator

_TRIES = 8


def fresh_problems(problems: list[Problem], seed: int, avoid: Collection[str]) -> list[Problem]:
    """Problems that were not generated stay, so a mix keeps its weights. No question in `avoid` is drawn."""
    places: dict[str, list[int]] = defaultdict(list)
    for place, problem in enumerate(problems):
        places[json.dumps(problem.metadata.get("generator"), sort_keys=True)].append(place)
    result = list(problems)
    for record, waiting in places.items():
        generator = Generator.of(problems[waiting[0]])
        for attempt in range(_TRIES):  # a task with few problems may yield only avoided ones; the stored ones then stay
            if generator and waiting:
                for drawn in generator.problems(len(waiting), derive_seed(seed, record, attempt)):
                    if drawn.question not in avoid:
                        place = waiting.pop()
                        result[place] = replace(drawn, verifier=problems[place].verifier)
    return result
