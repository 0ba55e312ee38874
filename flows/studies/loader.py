"""Loads a study: crosses its arms with its grid, and checks a recipe for each arm and seed."""

import functools
import graphlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.errors import InputError, suggest
from ...stages.common.benchmarking import BenchmarkConfig
from ..recipe.catalog import find_recipe, find_study
from ..recipe.graph import Node
from ..recipe.loader import Recipe, check_recipe
from ..recipe.source import Change, Overrides, merge, read_overrides, read_source, with_changes
from ..recipe.validation import validate
from ..recipe.yaml_tree import MOST_LEVELS, Origin, YamlNode, read_yaml
from .settings import ArmSettings, MeasureSettings, StudySettings

Seeds = int | Sequence[int] | None
MOST_RUNS = 10_000  # arms times seeds


@dataclass(frozen=True)
class Arm:
    """One variant of the recipe."""

    name: str
    family: str  # its name under `arms`, which the cells of a grid share
    description: str
    changes: dict[str, Any]  # what sets it apart
    against: str | None
    is_matched: bool
    measures: dict[str, MeasureSettings]
    recipes: dict[int, Recipe]  # by seed; each holds only the stages that the measures need
    written: YamlNode


@dataclass(frozen=True)
class Study:
    """A checked study."""

    name: str
    description: str
    file: Path
    seeds: list[int]
    control: str
    measures: list[str]
    arms: dict[str, Arm]
    source: YamlNode
    overrides: dict[str, Any]  # from `--set`, by dotted key; they win over every arm's own changes

    def choose(self, names: Sequence[str]) -> list[str]:
        """List the named arms, and the ones whose spending they are matched to. No name means all."""
        families = {arm.name: arm.family for arm in self.arms.values()}
        chosen = {arm for name in names for arm in _arms_called(name, families, None)} or set(self.arms)
        for arm in reversed(self.in_matching_order()):
            if arm.name in chosen and arm.is_matched and arm.against:
                chosen.add(arm.against)
        return [name for name in self.arms if name in chosen]

    def in_matching_order(self) -> list[Arm]:
        """List the arms, each matched one after the one that it is matched to, and otherwise as written."""
        waits = {name: [arm.against] if arm.is_matched and arm.against else [] for name, arm in self.arms.items()}
        try:
            order = list(graphlib.TopologicalSorter(waits).static_order())
        except graphlib.CycleError as error:
            raise self.arms[error.args[1][0]].written.error(
                f"The arms are matched in a cycle: {' → '.join(error.args[1])}.", "Give one of them `match: null`."
            ) from None
        free = [name for name in self.arms if not waits[name]]
        return [self.arms[name] for name in dict.fromkeys([*free, *order])]


def load_study(
    study: str | Path,
    *,
    overrides: Overrides = (),
    seeds: Seeds = None,
    pool: str | None = None,
    size: str | None = None,
) -> Study:
    """Read and check a study. `seeds` replaces its own, and `pool` goes to each stage that names none."""
    file = find_study(study)
    source = read_yaml(file)
    source.mapping("A study")
    if source.child("stages"):
        raise source.error(
            "This is a recipe, and not a study.", "Use `longthink run`, or name it as a study's `recipe`."
        )
    top, _ = validate(StudySettings, source, ("study",), file.parent)
    if size is not None:
        source = _at_size(source.with_child("name", YamlNode(f"{top.name or file.stem}-{size}", source.origin)), size)
        top, _ = validate(StudySettings, source, ("study",), file.parent)
    if seeds is None:
        seed_list = _seeds(top.seeds, source.nearest(("seeds",)))
    else:
        seed_list = _seeds(seeds, YamlNode.of(seeds, Origin("--seeds", ())))
    reader = _StudyReader(top, source, file, seed_list, overrides, pool)
    arms = reader.arms()
    measures = list(dict.fromkeys([*top.measures, *(name for arm in arms.values() for name in arm.measures)]))
    loaded = Study(
        top.name or file.stem,
        top.description,
        file,
        reader.seeds,
        reader.control,
        measures,
        arms,
        source,
        reader.overridden,
    )
    loaded.in_matching_order()  # refuses a cycle
    return loaded


def _at_size(source: YamlNode, size: str) -> YamlNode:
    """Give a study the keys of one of its `sizes`. If it has none, the size is its recipe's."""
    if not source.get("sizes"):
        return source.with_child("size", YamlNode(size, Origin("--size", source.origin.folders)))
    sizes = source.value["sizes"]
    if size not in sizes.value:
        fix = suggest(size, sizes.value, f"Its sizes are {', '.join(sizes.value)}.")
        raise sizes.error(f"The study has no size `{size}`.", fix)
    return replace(source, value=source.value | sizes.value[size].value)


def _seeds(seeds: int | Sequence[int], written: YamlNode) -> list[int]:
    """List the seeds, given a count or a list."""
    count = seeds if isinstance(seeds, int) else len(seeds)
    if count > MOST_RUNS:
        raise written.error(f"There are {count:,} seeds, and a study may have {MOST_RUNS:,} runs.", "Use fewer.")
    listed = list(range(max(seeds, 0)) if isinstance(seeds, int) else seeds)
    if not listed or min(listed) < 0:
        raise written.error(f"The seeds cannot be {seeds}.", "Give a count such as 3, or a list such as [0, 1, 2].")
    repeated = [seed for seed, uses in Counter(listed).items() if uses > 1]
    if repeated:
        raise written.error(f"The seed {repeated[0]} is listed twice.", "Remove one: it would narrow the intervals.")
    return listed


def _arms_called(name: str, families: Mapping[str, str], written: YamlNode | None) -> list[str]:
    """Find the arm of that name, or else all the cells of the grid that it was crossed with."""
    if name in families:
        return [name]
    cells = [arm for arm, family in families.items() if family == name]
    if cells:
        return cells
    fix = suggest(name, [*families, *families.values()], f"The arms are {'; '.join(families)}.")
    raise InputError(f"There is no arm `{name}`.", fix=fix, place=written.origin.label if written else None)


def _changes(written: YamlNode) -> list[Change]:
    """List what is under `set`, in the study or in one arm."""
    changes = written.child("set")
    return list(changes.value.items()) if changes else []


def _cells(grid: YamlNode | None) -> dict[str, list[Change]]:
    """List every combination of the grid's values, by a name such as `lr=0.1,samples=4`."""
    if grid is None:
        return {"": []}
    if math.prod(len(values.value) for values in grid.value.values()) > MOST_RUNS:
        raise grid.error(f"The grid has over {MOST_RUNS:,} cells.", "Vary fewer settings at once.")
    labels = _short_labels(list(grid.value))
    axes = [[(key, value) for value in values.value] for key, values in grid.value.items()]
    cells = {}
    for cell in itertools.product(*axes):
        name = ",".join(f"{labels[key]}={_shown(value)}" for key, value in cell)
        if name in cells:
            raise grid.error(f"The grid has `{name}` twice.", "Remove the repeated value.")
        cells[name] = list(cell)
    return cells


def _short_labels(keys: Sequence[str]) -> dict[str, str]:
    """Label each dotted key with as much of its end as tells it from the others."""
    endings = {}
    for key in keys:
        parts = key.split(".")[-MOST_LEVELS:]
        endings[key] = [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]
    uses = Counter(ending for own in endings.values() for ending in own)
    return {key: next((ending for ending in own if uses[ending] == 1), key) for key, own in endings.items()}


def _shown(value: YamlNode) -> str:
    return value.value if isinstance(value.value, str) else json.dumps(value.plain(), separators=(",", ":"))


@dataclass(frozen=True)
class _WrittenArm:
    """An arm, or one cell of it, before its recipe is checked."""

    family: str
    cell: str
    settings: ArmSettings
    written: YamlNode
    grid_changes: list[Change]


class _StudyReader:
    """Turns the settings of a study file into arms."""

    def __init__(
        self, top: StudySettings, source: YamlNode, file: Path, seeds: list[int], overrides: Overrides, pool: str | None
    ) -> None:
        self._top, self._source, self._file, self.seeds, self._pool = top, source, file, seeds, pool
        self._overrides = read_overrides(overrides, file)
        self.overridden = {key: value.plain() for key, value in self._overrides}
        self._read_source = functools.cache(read_source)
        self._stage_names: set[str] = set()
        self._written_arms = self._cross()
        self._families = {name: arm.family for name, arm in self._written_arms.items()}
        self.control = next(iter(self._written_arms))
        if top.control:
            self.control = self._called(top.control, source.child("control"))[0]

    def arms(self) -> dict[str, Arm]:
        arms = {name: self._arm(name, arm) for name, arm in self._written_arms.items()}
        for index, name in enumerate(self._top.shared):
            if name not in self._stage_names:
                fix = suggest(name, self._stage_names, f"The stages are {', '.join(sorted(self._stage_names))}.")
                raise self._source.nearest(("shared", index)).error(f"shared: there is no stage `{name}`.", fix)
        return arms

    def _called(self, name: str, written: YamlNode | None) -> list[str]:
        return _arms_called(name, self._families, written)

    def _cross(self) -> dict[str, _WrittenArm]:
        """Cross the arms with the grid's cells."""
        top, source = self._top, self._source
        if not top.arms and not top.grid:
            raise source.error("The study has no arms.", "Add `arms: {plain: {}, other: {set: {...}}}`, or a `grid`.")
        cells = _cells(source.child("grid"))
        runs = max(len(top.arms), 1) * len(cells) * len(self.seeds)
        if runs > MOST_RUNS:
            raise source.error(f"The study has {runs:,} runs.", f"Keep it to {MOST_RUNS:,}.")
        written_arms = {}
        for family, settings in (top.arms or {"": None}).items():
            written = source.nearest(("arms", family)) if top.arms else replace(source.value["grid"], value={})
            if top.arms and (not family.strip() or not family.isprintable()):
                raise written.error(f"{family!r} cannot name an arm.", "Use printable characters.")
            for cell, changes in cells.items():
                name = ",".join(filter(None, [family, cell]))
                written_arms[name] = _WrittenArm(family or name, cell, settings or ArmSettings(), written, changes)
        return written_arms

    def _arm(self, name: str, arm: _WrittenArm) -> Arm:
        own, against = arm.settings, self._against(name, arm)
        if own.match and against is None:
            message = f"`{name}` is a control, so it has no arm to match."
            raise arm.written.nearest(("match",)).error(message, "Remove its `match`, or give it an `against`.")
        match = own.match if "match" in own.model_fields_set else self._top.match
        is_matched = against is not None and match is not None
        measures = self._measures(name, arm)
        try:
            recipes = self._recipes(arm, measures, is_matched)
        except InputError as error:
            raise self._in_study(error, name, arm) from None
        changes: dict[str, Any] = {key: value for key, value in (("recipe", own.recipe), ("size", own.size)) if value}
        for key, value in [*_changes(arm.written), *arm.grid_changes]:
            changes[key] = self._as_run(key, value, recipes[self.seeds[0]])
        settings = {label: measure for label, (measure, _) in measures.items()}
        return Arm(name, arm.family, own.description, changes, against, is_matched, settings, recipes, arm.written)

    def _as_run(self, key: str, written: YamlNode, recipe: Recipe) -> Any:
        """Return the value of one of an arm's changes, which `--set` may have replaced in whole or in part."""
        if not any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in self.overridden):
            return written.plain()
        node: YamlNode | None = recipe.source
        for part in key.split("."):
            node = node and node.child(int(part) if part.isdecimal() else part)
        return node.plain() if node else self.overridden.get(key)

    def _in_study(self, error: InputError, name: str, arm: _WrittenArm) -> InputError:
        """Place an error in an arm's recipe at a line of the study: its own if it has one there, or else the arm's."""
        study_file = self._source.origin.label.rpartition(":")[0]
        if error.place and error.place.startswith(f"{study_file}:"):
            return InputError(f"arm `{name}`: {error.message}", fix=error.fix, place=error.place)
        cause = f"{error.place}: {error.message}" if error.place else error.message
        return arm.written.error(f"arm `{name}`: {cause}", error.fix)

    def _against(self, name: str, arm: _WrittenArm) -> str | None:
        """Find the arm that this one is paired with. In a grid, that is the other arm's same cell."""
        if arm.settings.against is None:
            is_control = name == self.control or "against" in arm.settings.model_fields_set
            return None if is_control else self.control
        written = arm.written.nearest(("against",))
        found = self._called(arm.settings.against, written)
        against = next((other for other in found if self._written_arms[other].cell == arm.cell), found[0])
        if against == name:
            raise written.error(f"`{name}` is against itself.", "Name another arm, or write `against: null`.")
        return against

    def _measures(self, arm_name: str, arm: _WrittenArm) -> dict[str, tuple[MeasureSettings, YamlNode]]:
        """Merge the arm's measures over the study's, and keep those that are for this arm."""
        common, own = self._source.value["measures"], arm.written.child("measures")
        measures = {}
        for name, written in (merge(common, own) if own else common).value.items():
            if written.removes:
                continue
            measure, _ = validate(MeasureSettings, written, ("measures", name), self._file.parent)
            named = [other for each in measure.arms or () for other in self._called(each, written.child("arms"))]
            if measure.arms is None or arm_name in named:
                measures[name] = measure, written
        if not measures:
            raise arm.written.error(f"No measure is for the arm `{arm_name}`.", "Give it one, or remove the arm.")
        return measures

    def _recipes(
        self, arm: _WrittenArm, measures: Mapping[str, tuple[MeasureSettings, YamlNode]], is_matched: bool
    ) -> dict[int, Recipe]:
        """Check the arm's recipe, and give it each seed."""
        file = self._recipe_file(arm)
        size = arm.settings.size if "size" in arm.settings.model_fields_set else self._top.size
        tree, _ = self._read_source(file, size)
        for changes in (_changes(self._source), _changes(arm.written), arm.grid_changes, self._overrides):
            tree = with_changes(tree, changes)
        tree = tree.with_child("register", YamlNode(False, tree.origin))
        recipe = check_recipe(tree, file)
        self._stage_names |= recipe.stages.keys()
        for label, (measure, written) in measures.items():
            _check_measure(label, measure, written, recipe)
        needed = recipe.with_ancestors(*(measure.stage for measure, _ in measures.values()))
        if is_matched:
            tree = self._with_budget(tree, recipe, needed, arm)
        if self._pool:
            unplaced = [name for name in needed if not recipe.stages[name].config.pool]
            tree = _set_in_stages(tree, unplaced, "pool", YamlNode(self._pool, Origin("--pool", tree.origin.folders)))
        shared = recipe.with_ancestors(*(name for name in self._top.shared if name in recipe.stages))
        for name in shared:
            tree = _set_in_stages(tree, [name], "seed", YamlNode(recipe.stages[name].config.seed, tree.origin))

        def with_seed(seed: int) -> Recipe:
            seeded = check_recipe(tree.with_child("seed", YamlNode(seed, tree.origin)), file)
            return replace(seeded, stages={name: node for name, node in seeded.stages.items() if name in needed})

        return {seed: with_seed(seed) for seed in self.seeds}

    def _recipe_file(self, arm: _WrittenArm) -> Path:
        name = arm.settings.recipe or self._top.recipe
        if name is None:
            raise self._source.error("It has no recipe.", "Add `recipe:` at the top of the study.")
        try:
            return find_recipe(name, self._file.parent)
        except InputError as error:
            written = arm.written if arm.settings.recipe else self._source
            raise written.nearest(("recipe",)).error(error.message, error.fix) from None

    def _with_budget(self, tree: YamlNode, recipe: Recipe, needed: set[str], arm: _WrittenArm) -> YamlNode:
        """Give the matched stage a stand-in token budget, to find now the settings that cannot go with one."""
        written = (arm.written if arm.settings.match else self._source).nearest(("match",))
        stage = matched_stage({name: node for name, node in recipe.stages.items() if name in needed})
        if stage is None:
            raise written.error("It has no `rl` stage to match with.", "Give this arm `match: null`.")
        tree = _set_in_stages(tree, [stage], "token_budget", YamlNode(1, written.origin))
        try:
            check_recipe(tree, recipe.file)
        except InputError as error:
            error.message += f" Matching gives `{stage}` a token budget, so its last step is not known beforehand."
            if "critic" not in error.message:
                error.fix = f"Use `{stage}` itself, or drop `match`."
            raise
        return tree


def matched_stage(stages: Mapping[str, Node]) -> str | None:
    """Find the stage that gets the token budget of a matched arm: the last `rl` stage."""
    return next((name for name, node in reversed(list(stages.items())) if node.kind == "rl"), None)


def _set_in_stages(tree: YamlNode, names: Iterable[str], setting: str, value: YamlNode) -> YamlNode:
    stages = tree.value["stages"]
    for name in names:
        stages = stages.with_child(name, stages.value[name].with_child(setting, value))
    return tree.with_child("stages", stages)


def _check_measure(name: str, measure: MeasureSettings, written: YamlNode, recipe: Recipe) -> None:
    """Check that the stage will have the measure, as far as that can be known before it runs."""
    if measure.stage not in recipe.stages:
        fix = suggest(measure.stage, recipe.stages, f"The stages are {', '.join(recipe.stages)}.")
        raise written.nearest(("stage",)).error(f"measures.{name}: there is no stage `{measure.stage}`.", fix)
    node = recipe.stages[measure.stage]
    if measure.last and node.plugin is None and node.stage.holds != "training":
        message = f"measures.{name}: `{measure.stage}` does not train, so it has no curves."
        raise written.nearest(("last",)).error(message, "Remove `last`, or name a training stage.")
    if isinstance(node.config, BenchmarkConfig) and node.plugin is None:
        starts = [f"{model}.{benchmark}." for model in node.config.models for benchmark in node.config.benchmarks]
        if not measure.metric.startswith(tuple(starts)):
            examples = [f"{start}accuracy" for start in starts]
            raise written.nearest(("metric",)).error(
                f"measures.{name}: `{measure.metric}` names no model and benchmark of `{measure.stage}`.",
                suggest(measure.metric, examples, f"Write MODEL.BENCHMARK.METRIC, as in `{examples[-1]}`."),
            )
