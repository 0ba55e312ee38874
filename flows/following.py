"""Finds a run from another terminal, and the stages that a dead driver left with workers."""

from dataclasses import dataclass

from ..core.errors import InputError, suggest
from ..infra.orders import News, Order, Orders
from ..infra.runs import AT_ONCE, Run
from ..infra.workspace import Workspace
from .addresses import names_run


def find_runs(workspace: Workspace, ref: str | None) -> list[Run]:
    """The runs that a recipe's name or file, or an id, stands for: the live ones first, and then the newest."""
    runs = list(workspace.runs.newest_first())
    found = [run for run in runs if ref is None or names_run(ref, run)]
    if not found:
        fix = suggest(ref or "", {run.recipe for run in runs}, "Check LONGTHINK_HOME, and the folder that you are in.")
        raise InputError(f"The workspace {workspace.home} has no run{f' `{ref}`' if ref else 's'}.", fix=fix)
    return sorted(found, key=lambda run: run.status != "running")


@dataclass
class Orphan:
    """A stage that goes on without its driver, who would have copied its news into the run's files."""

    orders: Orders
    order: Order
    _read: int = 0

    def is_open(self) -> bool:
        return self.orders.is_open(self.order)

    def status(self) -> str:
        pulse = self.orders.pulse(self.order)
        if pulse and pulse.outcome:
            error = pulse.outcome.error
            return "ran" if error is None else "stopped" if error["type"] == "Stopped" else "failed"
        return "killed" if not self.is_open() else "running" if pulse and pulse.began else "waiting"

    def news(self) -> News:
        """Since the last call."""
        pulse, start = self.orders.pulse(self.order), self._read
        self._read = pulse.news if pulse else start
        return self.orders.news(self.order, start, self._read)

    def request_stop(self, *, at_once: bool) -> None:
        if self.orders.pulse(self.order):
            self.orders.set_note(self.order, "stop", AT_ONCE if at_once else "")
        else:
            self.orders.close(self.order)


def find_orphans(workspace: Workspace, run: Run) -> dict[str, Orphan]:
    if run.status != "killed":
        return {}
    orders = Orders(workspace.store)
    keys = {name: entry.key for name, entry in run.stages.items() if entry.pool and entry.key and not entry.record}
    return {name: Orphan(orders, order) for name, key in keys.items() if (order := orders.current(key))}
