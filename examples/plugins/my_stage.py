"""A stage. It is cached like any other, by its settings, its inputs and this file's source."""

from typing import Literal

from longthink.core import ProblemsRef
from longthink.data_pipeline import read_problems, write_problems
from longthink.stages import Context, Inputs, StageConfig, stage


class ParityConfig(StageConfig):
    problems: ProblemsRef
    parity: Literal["even", "odd"] = "even"


@stage(ParityConfig, makes="problems")
def keep_by_parity(config: ParityConfig, inputs: Inputs, context: Context) -> dict[str, int]:
    """Keep the problems that start with an even, or an odd, digit."""
    problems = read_problems(inputs[config.problems].path)
    kept = [problem for problem in problems if int(problem.question[0]) % 2 == (config.parity == "odd")]
    write_problems(kept, context.out)
    return {"read": len(problems), "kept": len(kept)}
