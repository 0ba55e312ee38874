"""What made an artifact and what used it, read from the manifests alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..infra.records import Record
from ..infra.store import Store
from .addresses import Home, Unknown, find, open_workspace


@dataclass(frozen=True)
class Lineage:
    name: str
    record: Record | None  # None for a file or a model from outside, of which only the uses are known
    made_from: list[Record]  # each before those that used it
    used_by: list[Record]  # likewise
    direct_users: list[str]  # ids, out of `used_by`

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "artifact": _facts(self.record) if self.record else None,
            "made_from": [_facts(record) for record in self.made_from],
            "used_by": [_facts(record) for record in self.used_by],
        }


def trace_lineage(ref: str | Path, *, home: Home = None) -> Lineage:
    """`ref` is anything that `resolve` takes, or a data file, model folder or hub id that a stage has read."""
    workspace = open_workspace(home)
    records = workspace.store.records()[::-1]
    try:
        found = find(str(ref), workspace)
    except Unknown:
        path = Path(ref).expanduser().resolve()
        content = workspace.hashes.content(path) if path.is_file() else None

        def reads_it(record: Record) -> bool:
            files = any(file.digest == content if content else file.path == str(path) for file in record.sources)
            sources = [given.source for given in record.inputs if given.source]
            return files or any(
                source == str(path) or str(ref) in (source, source.partition("@")[0]) for source in sources
            )

        if not any(map(reads_it, records)):
            raise
        return Lineage(str(ref), None, [], *_users(records, reads_it))

    def uses_it(record: Record) -> bool:
        parts = [given.part for given in record.inputs if given.artifact == found.record.digest]
        return found.part in parts if found.part else bool(parts) or record.grew_from == found.record.id

    return Lineage(found.name, found.record, ancestors(found.record, workspace.store), *_users(records, uses_it))


def ancestors(record: Record, store: Store) -> list[Record]:
    """Each before those that used it."""
    found: dict[str, Record] = {}
    waiting = [record]
    while waiting:
        for parent in parent_ids(waiting.pop()):
            if parent not in found and (stored := store.record(parent)):
                found[parent] = stored
                waiting.append(stored)
    return sorted(found.values(), key=lambda each: each.created)


def parent_ids(record: Record) -> list[str]:
    return [each for each in [*(given.record for given in record.inputs), record.grew_from] if each]


def _users(oldest_first: Iterable[Record], uses_it: Callable[[Record], bool]) -> tuple[list[Record], list[str]]:
    users: dict[str, Record] = {}
    digests: set[str | None] = set()
    for record in oldest_first:
        if uses_it(record) or record.grew_from in users or any(given.artifact in digests for given in record.inputs):
            users[record.id] = record
            digests.add(record.digest)
    return list(users.values()), [record.id for record in users.values() if uses_it(record)]


def _facts(record: Record) -> dict[str, Any]:
    shown = {
        "id",
        "recipe",
        "stage",
        "kind",
        "key",
        "digest",
        "created",
        "inputs",
        "sources",
        "grew_from",
        "mlflow_run",
    }
    return {**record.model_dump(mode="json", include=shown), "metrics": record.named_metrics}
