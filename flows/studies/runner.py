"""Runs a study as one run of the joined recipe, so that it resumes, stops and is kept like any other."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import InputError, StageError, Stopped
from ...core.limits import MOST_PROCESSES
from ...evaluation.study_results import ArmResult, StudyResult, TrialResult, measure_over_seeds
from ...infra.secrets import redact
from ...infra.workspace import Home, open_workspace
from ..execution.process_pool import ProcessPool
from ..execution.run_state import Listener
from ..planning.placement import Placement
from ..planning.planner import Plan
from ..prefect_api.invocation import Invocation, invocation_of
from ..recipe.source import Overrides
from ..runner import RecipeRunner
from .export import as_markdown, files_in, write_files
from .graph import Joined, join
from .loader import Seeds, Study, load_study
from .metrics import measure_trial
from .planner import StudyPlanner
from .tracking import StudyTracker

_SENT_AT_ONCE = 32  # stages in a pool's queue or with its workers


class _Incomplete(StageError):
    """Ends the run as failed, after its results have been written."""


def run_study(
    study: str | Path,
    *,
    size: str | None = None,
    overrides: Overrides = (),
    seeds: Seeds = None,
    arms: str | Sequence[str] = (),
    jobs: int | None = None,
    pool: str | None = None,
    out: str | Path | None = None,
    home: Home = None,
    on_event: Listener | None = None,
) -> StudyResult:
    """Run a study, given its path or bundled name. The tables and the page go into `out`, by default `NAME-study`.

    A bad study raises `InputError` before any stage starts. A run that fails raises nothing: see the result's `failed`.
    """
    loaded, joined = _load(study, size, overrides, seeds, arms, jobs, pool)
    files = files_in(out, loaded.name)
    workspace = open_workspace(home)
    options = {
        "size": size,
        "seeds": [] if seeds is None else loaded.seeds,
        "arms": [arms] if isinstance(arms, str) else list(arms),
        "jobs": jobs,
        "pool": pool,
        "out": out and str(out),
    }
    invocation = invocation_of("study", study, loaded.file, overrides, workspace, **options)
    runner = _StudyRunner(loaded, StudyPlanner(joined, workspace, jobs), files, on_event, invocation)
    with contextlib.suppress(_Incomplete):
        runner.run()
    return runner.result


def plan_study(
    study: str | Path,
    *,
    size: str | None = None,
    overrides: Overrides = (),
    seeds: Seeds = None,
    arms: str | Sequence[str] = (),
    jobs: int | None = None,
    pool: str | None = None,
) -> tuple[Study, Joined, Plan]:
    """Say what `run_study` would do with the same arguments, and run nothing."""
    loaded, joined = _load(study, size, overrides, seeds, arms, jobs, pool)
    return loaded, joined, StudyPlanner(joined, open_workspace(None), jobs, strict=False).plan()


def _load(
    study: str | Path,
    size: str | None,
    overrides: Overrides,
    seeds: Seeds,
    arms: str | Sequence[str],
    jobs: int | None,
    pool: str | None,
) -> tuple[Study, Joined]:
    if jobs is not None and not 1 <= jobs <= MOST_PROCESSES:
        raise InputError(f"`--jobs` cannot be {jobs}.", fix=f"Give a number from 1 to {MOST_PROCESSES:,}.")
    loaded = load_study(study, overrides=overrides, seeds=seeds, pool=pool, size=size)
    return loaded, join(loaded, loaded.choose([arms] if isinstance(arms, str) else arms))


def _stages_at_once(planner: StudyPlanner) -> int:
    if planner.jobs:
        return planner.jobs
    if any(node.config.pool for node in planner.recipe.stages.values()):
        return _SENT_AT_ONCE
    return max(planner.machine.cores, len(planner.machine.gpus))


class _StudyRunner(RecipeRunner):
    """Runs the joined recipe past any failure, and then sums up its trials."""

    result: StudyResult

    def __init__(
        self,
        study: Study,
        planner: StudyPlanner,
        files: dict[str, Path],
        listener: Listener | None,
        invocation: Invocation,
    ) -> None:
        super().__init__(planner, listener, invocation, keeps_going=True, at_once=_stages_at_once(planner))
        self._study, self._study_planner, self._files = study, planner, files

    def open_tracker(self) -> StudyTracker:
        self._study_tracker = StudyTracker(self._study, self._study_planner.joined, self.state)
        return self._study_tracker

    def warm_up(self, processes: ProcessPool, placements: list[Placement]) -> None:
        """Start a process for each of the `jobs` that will hold a model."""
        processes.warm_up(placements)
        with_models = [placement for placement in placements if placement.loads_model]
        for placement in with_models[1 : self._study_planner.jobs or 1]:
            processes.warm_up([placement])

    def conclude(self) -> None:
        """Write the study's tables and page, and log them, even if some of its trials failed."""
        if None in self.errors:
            raise self.errors[None]
        if self.state.stopped_for() and len(self.results) < len(self.plan.stages):
            raise Stopped("Stopped.", fix="Run again to resume.")
        tracker = self._study_tracker
        result = self._gather()
        tracker.conclude(result, as_markdown(result))
        self.result = dataclasses.replace(result, run_id=tracker.parent_id())
        write_files(self.result)
        for file in self._files.values():
            tracker.attach(file)
        if result.failed:
            raise _Incomplete(f"{len(result.failed)} of {len(self._study_planner.joined.trials)} runs failed.")

    def _gather(self) -> StudyResult:
        study, planner = self._study, self._study_planner
        runs: dict[str, dict[int, TrialResult]] = {}
        for trial in planner.joined.trials:
            runs.setdefault(trial.arm.name, {})[trial.seed] = measure_trial(trial, planner, self.results, self.errors)
        arms = {
            name: ArmResult(
                description=arm.description,
                changes=redact(arm.changes),
                against=arm.against,
                match="tokens" if arm.is_matched else None,
                measures={
                    measure: measure_over_seeds(measure, runs[name], runs.get(arm.against or ""))
                    for measure in study.measures
                    if measure in arm.measures
                },
                runs=runs[name],
            )
            for name, arm in study.arms.items()
            if name in runs
        }
        measures = [measure for measure in study.measures if any(measure in arm.measures for arm in arms.values())]
        run = self.state.run
        return StudyResult(
            study.name,
            study.description,
            run.id,
            None,
            study.seeds,
            study.control,
            measures,
            arms,
            self._files,
            redact(study.overrides),
        )
