"""Puts numbers on the stages' workloads, by following their inputs back to models and data of known size."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from ...core.errors import LongthinkError
from ...core.settings import ModelRef, ProblemsRef, TextModelRef
from ...data_pipeline.data_size import DataSize, measure_problems
from ...data_pipeline.mix import shares
from ...data_pipeline.storage import stream_problems
from ...stages.workload import DerivedModel, NewModel, OutputRows, Reinforcement, Supervised
from ..artifacts.refs import step_of
from ..recipe.graph import Node, find_refs
from ..recipe.loader import Recipe
from .inputs import ResolvedInput
from .memory import Work
from .model_shape import Shape, shape_of

Shapes = Mapping[str, Shape | None]  # of a stage's input models that have weights; None where the config does not say

# Memory has to hold the longest row, which the first rows do not tell. These stand in for its lengths.
_PROMPT_TOKENS = 512
_TRACE_TOKENS = 4096


class Sizer:
    """Sizes a recipe's stages before they have run. `cached` holds the results of those that have."""

    def __init__(
        self, recipe: Recipe, external: Mapping[str, ResolvedInput], cached: Mapping[str, ResolvedInput]
    ) -> None:
        self._recipe = recipe
        self._external = external
        self._cached = cached
        self._known_data: dict[str, DataSize] = {}
        self._known_shapes: dict[str, Shape | None] = {}

    def input_shapes(self, node: Node) -> Shapes:
        sources = {name: node.links[name].source for name in model_names(node)}
        return {name: self._shape(source) for name, source in sources.items() if not self._is_server(source)}

    def responses(self, node: Node) -> int | None:
        """The most responses that a stage which only samples asks of each model."""
        generation = node.config.workload().generation
        if generation is None or not generation.problems:
            return None
        problems = 0
        for name in generation.problems:
            rows = self.data(node, name).rows
            if rows is None:
                return None
            problems += min(rows, generation.limit or rows)
        return problems * generation.samples

    def steps(self, node: Node) -> int | None:
        """The step at which a stage stops training, counting those that it takes over by `continue_from`."""
        training = node.config.workload().training
        if training is None:
            return None
        if isinstance(training, Reinforcement) or training.steps or training.fills_window:
            return training.steps
        rows = self.data(node, training.data).rows
        return math.ceil(training.epochs * rows / training.batch_size) if rows else None

    def inherited_steps(self, node: Node) -> int:
        """The steps that a stage takes over by `continue_from`, and so does not train."""
        training = node.config.workload().training
        if training is None or training.settings.continue_from is None:
            return 0
        link = node.links[training.settings.continue_from]
        if (given := self._external.get(link.source)) and given.record:
            return step_of(given.origin.part) or max(given.record.checkpoints(), default=0)
        if link.address[1:].isdigit():
            return int(link.address[1:])
        earlier = self._recipe.stages.get(link.source)
        return (earlier and self.steps(earlier)) or 0

    def data(self, node: Node, name: ProblemsRef) -> DataSize:
        """Gauge one of a stage's sets of problems. Its rows are an upper bound until it has been made."""
        link = node.links[name]
        if link.source not in self._known_data:
            self._known_data[link.source] = self._output_data(link.source)
        whole, split = self._known_data[link.source], link.address.removeprefix(".")
        if (made := self._cached.get(link.source)) and made.record:
            return replace(whole, rows=made.record.metrics.get("splits", {}).get(split, whole.rows))
        output = self._recipe.stages[link.source].config.workload().rows
        size = output.splits.get(split) if output else None
        if size is None:
            return whole
        return replace(whole, rows=int(size) if size >= 1 else whole.rows and math.ceil(whole.rows * size))

    def _is_server(self, source: str) -> bool:
        return source not in self._recipe.stages and self._recipe.models[source].server is not None

    def _shape(self, source: str) -> Shape | None:
        if source not in self._known_shapes:
            if source in self._recipe.stages:
                self._known_shapes[source] = self._output_shape(self._recipe.stages[source])
            elif source in self._external:
                self._known_shapes[source] = stored_shape(self._external[source])
        return self._known_shapes.get(source)

    def _output_shape(self, node: Node) -> Shape | None:
        match node.config.workload().model:
            case NewModel(config):
                return shape_of(config)
            case DerivedModel(parent, window):
                shape = self._shape(node.links[parent].source)
                if shape is None:
                    return None
                return replace(shape, window=window(shape.window), is_assumed=shape.is_assumed or bool(node.plugin))
            case None:
                return None

    def _output_data(self, source: str) -> DataSize:
        if (made := self._cached.get(source)) and made.record:
            rows = made.record.metrics.get("kept")
            with suppress(LongthinkError, OSError):  # its files may have been evicted, or be in a shared store
                return measure_problems(stream_problems(made.artifact.path), rows)
            return DataSize(rows)
        node = self._recipe.stages[source]
        output = node.config.workload().rows
        if output is None:
            return DataSize()
        if output.mix_of:
            return self._mixed(node, output)
        size = self.data(node, output.subset_of) if output.subset_of else output.measure()
        bounds = [rows for rows in (size.rows and size.rows * output.copies, output.at_most) if rows]
        size = replace(size, rows=min(bounds, default=None))
        if output.written_tokens:
            return replace(size, solution_characters=None, solution_limit=output.written_tokens)
        return size

    def _mixed(self, node: Node, output: OutputRows) -> DataSize:
        """Gauge a mix. Its lengths are those of its parts, if each one's are known."""
        parts = [self.data(node, name) for name in output.mix_of]
        sizes = [part.rows or 0 for part in parts]
        weights = [
            size if weight is None else weight for size, weight in zip(sizes, output.mix_of.values(), strict=True)
        ]
        rows = sum(shares(weights, output.at_most, sizes)) if all(sizes) else output.at_most

        def mean(lengths: list[float | None]) -> float | None:
            known = [length for length in lengths if length is not None]
            return fmean(known, weights if any(weights) else None) if len(known) == len(parts) else None

        return DataSize(
            rows,
            mean([part.prompt_characters for part in parts]),
            mean([part.solution_characters for part in parts]),
            max(filter(None, (part.solution_limit for part in parts)), default=None),
        )


def model_names(node: Node) -> list[str]:
    """The models that a stage's config names, servers included."""
    return [str(ref) for _, ref in find_refs(node.config) if isinstance(ref, ModelRef)]


def input_shapes(inputs: Mapping[str, ResolvedInput]) -> Shapes:
    """The shapes of a stage's models, once its inputs exist."""
    return {name: stored_shape(given) for name, given in inputs.items() if given.artifact.kind == "model"}


def stored_shape(model: ResolvedInput) -> Shape | None:
    """Read a model's shape from its config.json. For a hub model, only that file is downloaded."""
    if model.artifact.kind != "model":
        return None
    if model.on_hub:
        model.on_hub.download_config()
    try:
        config = json.loads((model.artifact.path / "config.json").read_bytes())
    except (OSError, ValueError):
        return None
    return shape_of(config, model.parameters) if isinstance(config, dict) else None


def work_of(node: Node, shapes: Shapes, responses: int | None = None) -> Work | None:
    """What a stage asks of the model that it trains, or else of its largest one. None where no shape is known."""
    workload = node.config.workload()
    training, generation = workload.training, workload.generation
    if training:
        shape = shapes.get(training.settings.model)
        return shape and _with_other_models(_training_work(training, shape, shapes), node, shapes)
    writers = [shape for name, shape in shapes.items() if not generation or _writes_text(node, name)]
    shape = max(filter(None, writers), key=lambda shape: shape.parameters, default=None)
    if shape is None:
        return None
    if generation:
        prompt = _prompt_tokens(shape, generation.max_tokens)
        work = Work(shape, prompt, generation.max_tokens, sampled=responses or node.config.resources.max_sequences)
        return _with_other_models(work, node, shapes)
    if node.stage.holds == "training":  # a user's own trainer, which says no more
        return Work(shape, prompt=0, response=min(_TRACE_TOKENS, shape.window), trained=shape.parameters, per_update=1)
    return Work(shape, prompt=0, response=0)


def _writes_text(node: Node, name: str) -> bool:
    """Whether the stage opens an engine on this model. Of a user's own stage, that has to be assumed."""
    return bool(node.plugin) or any(isinstance(ref, TextModelRef) and ref == name for _, ref in find_refs(node.config))


def _with_other_models(work: Work, node: Node, shapes: Shapes) -> Work:
    """Add the judges and reward models. In a stage that only samples, judges take turns with the other models."""
    training = node.config.workload().training
    judges, scorers = {}, {}
    for place, ref in find_refs(node.config):
        if not (isinstance(ref, ModelRef) and (shape := shapes.get(ref))):
            continue
        if isinstance(ref, TextModelRef):
            judges[ref] = shape
        elif not node.plugin and place[0] not in ("model", "continue_from", "teacher"):
            scorers[ref] = shape
    return replace(work, judges=tuple(judges.values()) if training else (), scorers=tuple(scorers.values()))


def _training_work(training: Supervised | Reinforcement, shape: Shape, shapes: Shapes) -> Work:
    lora = training.settings.lora
    trained = shape.adapters(lora.rank, lora.modules) if lora else shape.parameters
    if isinstance(training, Supervised):
        usual_length = shape.window if training.fills_window else _TRACE_TOKENS
        length = min(training.max_length or usual_length, shape.window)
        return Work(shape, prompt=0, response=length, trained=trained, per_update=training.batch_size)
    responses = training.prompts * training.group_size
    return Work(
        shape,
        prompt=_prompt_tokens(shape, training.longest_response),
        response=training.longest_response,
        trained=trained,
        per_update=math.ceil(responses / training.updates),
        per_prompt=training.group_size,
        sampled=responses * training.batches_in_flight,
        reference=training.has_reference,
        critic=training.has_critic,
        replays_routes=training.replays_routes,
        teacher=shapes.get(training.teacher) if training.teacher else None,
    )


def _prompt_tokens(shape: Shape, response: int) -> int:
    return max(min(_PROMPT_TOKENS, shape.window - response), 1)
