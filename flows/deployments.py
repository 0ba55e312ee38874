"""The flows that Prefect starts: for a schedule, a deployed recipe, or a retry.

Users' deployments store this module's path, the flows' names and their parameters' names, so none of them may change.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from prefect import flow, get_run_logger
from prefect.states import Completed, Failed, State

from ..core.errors import LongthinkError
from ..infra.events import Event
from ..infra.workspace import Workspace
from .execution.run_state import Listener
from .prefect_api.interruptions import end_flow, end_flow_with
from .prefect_api.invocation import IN_DEPLOYED_FLOW


@flow(name="longthink-pipeline", persist_result=False)
def pipeline(
    recipe: str,
    size: str | None = None,
    overrides: list[str] = [],  # noqa: B006  # a list that may also be null gets a worse form in the UI
    only: list[str] = [],  # noqa: B006
    from_stage: list[str] = [],  # noqa: B006
    until: list[str] = [],  # noqa: B006
    folder: str = "",
    home: str = "",
) -> State:
    """Read the recipe afresh, and run the stages that are not cached.

    Args:
        recipe: A YAML file, or a bundled recipe's name.
        size: One of the recipe's sizes.
        overrides: Settings as KEY=VALUE, such as stages.rl.steps=50.
        only: Run these stages alone, even if they are cached.
        from_stage: Run these stages and all that follow them, even if they are cached.
        until: Run only these stages and what they need.
        folder: What relative paths start from.
        home: The workspace.
    """
    from .commands.run_report import report_of
    from .runner import run_recipe

    with _hosting(recipe, folder, home) as (recipe, workspace):
        try:
            result = run_recipe(
                recipe,
                size=size or None,
                overrides=overrides,
                only=only or None,
                from_stage=from_stage or None,
                until=until or None,
                home=workspace,
                on_event=_flow_logger(),
            )
        except LongthinkError as error:
            return end_flow_with(error)
        report = report_of(result, workspace, get_run_logger().warning)
    ran = sum(stage.status == "ran" for stage in result.stages.values())
    news = [f"{ran} of {len(result.stages)} stages ran."]
    news += [f"The model is {result.registered}."] if result.registered else []
    news += [f"The report is {report}."] if report else []
    return _conclude(" ".join(news), has_failed=False)


@flow(name="longthink-nightly", persist_result=False)
def nightly(
    recipe: str,
    size: str | None = None,
    overrides: list[str] = [],  # noqa: B006
    folder: str = "",
    home: str = "",
) -> State:
    """Read the recipe afresh, run what has changed, and test its model against the champion.

    Args:
        recipe: A YAML file, or a bundled recipe's name.
        size: One of the recipe's sizes.
        overrides: Settings as KEY=VALUE, such as stages.check.samples=8.
        folder: What relative paths start from.
        home: The workspace.
    """
    from .nightly.gate import run_nightly

    with _hosting(recipe, folder, home) as (recipe, workspace):
        try:
            night = run_nightly(recipe, size=size or None, overrides=overrides, home=workspace, on_event=_flow_logger())
        except LongthinkError as error:
            return end_flow_with(error)
    return _conclude(night.summary(), has_failed=night.outcome == "worse")


@flow(name="longthink-study", persist_result=False)
def study(
    study: str,
    overrides: list[str] = [],  # noqa: B006
    seeds: list[int] = [],  # noqa: B006
    arms: list[str] = [],  # noqa: B006
    jobs: int | None = None,
    pool: str | None = None,
    out: str | None = None,
    folder: str = "",
    home: str = "",
    size: str | None = None,
) -> State:
    """Read the study afresh, run the stages that are not cached, and write its tables and page.

    Args:
        study: A YAML file, or a bundled study's name.
        overrides: Settings of every arm's recipe, as KEY=VALUE.
        seeds: These replace the study's own.
        arms: Run only these arms.
        jobs: How many stages run at once.
        pool: The work pool of the stages that name none.
        out: The folder for the tables and the page.
        folder: What relative paths start from.
        home: The workspace.
        size: One of the study's sizes, or of its recipe's.
    """
    from .studies import run_study

    with _hosting(study, folder, home) as (study, workspace):
        try:
            result = run_study(
                study,
                size=size,
                overrides=overrides,
                seeds=seeds or None,
                arms=arms,
                jobs=jobs,
                pool=pool or None,
                out=out or None,
                home=workspace,
                on_event=_flow_logger(),
            )
        except LongthinkError as error:
            return end_flow_with(error)
    failures = "".join(f"`{arm}` failed on seed {seed}. " for arm, seed in result.failed[:10])
    return _conclude(f"{failures}The page is {result.files['page']}.", has_failed=bool(result.failed))


@flow(name="longthink-unrepeatable", persist_result=False)
def unrepeatable() -> State:
    """Runs whose recipe was not read from a file, or whose overrides held a credential. Prefect cannot start them."""
    return _conclude(
        "Prefect cannot start this run: its recipe was not read from a file, or an override held a credential. "
        "Repeat the command or program that started it, and it resumes.",
        has_failed=True,
    )


@contextlib.contextmanager
def _hosting(file: str, folder: str, home: str) -> Iterator[tuple[str, Workspace]]:
    """Run a command as part of the current flow, in the user's folder. Yield its file and its workspace."""
    if home:
        home, (file, folder) = _after_a_move(home, [file, folder])
    with contextlib.suppress(FileNotFoundError):
        os.chdir(folder)  # a worker starts in an empty one, and paths in `overrides` are relative to the user's
    token = IN_DEPLOYED_FLOW.set(True)
    try:
        yield file, Workspace(home or None)
    finally:
        IN_DEPLOYED_FLOW.reset(token)


def _flow_logger() -> Listener:
    """Make a listener that logs the run's own notes and warnings. A stage's are in its task's log."""
    logger = get_run_logger()

    def listen(event: Event) -> None:
        if "message" in event and event["stage"] is None:
            (logger.warning if event["event"] == "warning" else logger.info)("%s", event["message"])

    return listen


def _conclude(message: str, *, has_failed: bool) -> State:
    logger = get_run_logger()
    (logger.error if has_failed else logger.info)("%s", message)
    return end_flow((Failed if has_failed else Completed)(message=message))


def _after_a_move(home: str, paths: list[str]) -> tuple[str, list[str]]:
    """Return a schedule's workspace and paths as they are now, if the workspace has moved since it was scheduled.

    A schedule that lies in this worker's own Prefect database has moved with it. Paths beside the old workspace that
    are gone too moved along, as when a whole project folder is renamed.
    """
    workers_home = Workspace().home
    is_own_database = os.environ.get("PREFECT_HOME") == str(workers_home / "prefect")
    if Path(home).exists() or not is_own_database:
        return home, paths

    def followed(text: str) -> str:
        path, old_project = Path(text), Path(home).parent
        if path.exists() or not path.is_relative_to(old_project):
            return text
        return str(workers_home.parent / path.relative_to(old_project))

    return str(workers_home), [followed(text) for text in paths]
