"""The bundled recipes, and a first recipe of one's own."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import InputError
from .recipe_source import bundled_recipes, find_recipe, read_yaml

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROWS_READ = 200

_TEMPLATE = """\
# `longthink plan {file}` says what would run, and `longthink run {file}` runs it.
# `longthink recipes --kind rl` lists the settings of a kind of stage.
name: {name}
model: {model}  # a hub id or a folder, known to the stages as `base`
seed: 0
stages:
{data}
  clean: {{kind: clean, problems: raw, decontaminate_against: [{test}]}}
{cold}\
  rl: {{kind: rl, model: {start}, problems: clean, steps: 8, max_tokens: 128, reference: {{kl: 0.001}}}}
  report: {{kind: evaluate, models: [{models}], benchmarks: [{test}], samples: 2, max_tokens: 128}}
"""
_GENERATED = """\
  # For your own problems, put `source: train.jsonl` in place of `generate` and `count`.
  raw: {kind: load, generate: digit_sum, count: 600, splits: {test: 50}}"""


@dataclass(frozen=True)
class BundledRecipe:
    name: str
    description: str
    file: Path


def list_recipes() -> list[BundledRecipe]:
    shown = {name: file for name, file in bundled_recipes().items() if not file.name.startswith("_")}
    return [BundledRecipe(name, str(read_yaml(file).get("description") or ""), file) for name, file in shown.items()]


def init_recipe(
    path: str | Path = "recipe.yaml",
    *,
    like: str | None = None,
    model: str | None = None,
    data: str | Path | None = None,
    test: str | Path | None = None,
) -> Path:
    """Writes a recipe that runs as it is, and returns its file. A `path` with no `.yaml` is a folder for it."""
    file = Path(path) if Path(path).suffix in (".yaml", ".yml") else Path(path, "recipe.yaml")
    if file.exists():
        raise InputError(f"{file} already exists.", fix="Name another file.")
    name = (file.resolve().parent.name or "recipe") if file.stem == "recipe" else file.stem
    if like and (model or data or test):
        raise InputError("A copy of a recipe keeps its model and data.", fix="Copy it first, and then edit the file.")
    text = _copy(like, name, file) if like else _fresh(file, name, model or DEFAULT_MODEL, data, test)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}.", fix="Name another place.") from None
    return file


def _copy(like: str, name: str, file: Path) -> str:
    original = find_recipe(like)
    if str(like) not in bundled_recipes():  # its paths are relative to its own folder, which `extends` honours
        return f"name: {_scalar(name)}\nextends: {_relative(original, file)}\n"
    text = re.sub(r"(?m)^name:.*\n", "", original.read_text(encoding="utf-8"))

    def anchor(word: re.Match[str]) -> str:  # the small data files that ship beside it
        return _scalar(str(original.parent / word[0])) if (original.parent / word[0]).is_file() else word[0]

    return f"name: {_scalar(name)}\n" + re.sub(r"(?<=[ \[])\w[\w-]*/[\w./-]+", anchor, text)


def _fresh(file: Path, name: str, model: str, data: str | Path | None, test: str | Path | None) -> str:
    if test and not data:
        raise InputError("A test set needs training data beside it.", fix="Give `--data` too.")
    has_traces, stages = True, _GENERATED
    if data:
        from ..data_pipeline import load_problems

        has_traces = any(problem.is_trace for problem in load_problems(str(data), limit=_ROWS_READ).problems)
        split = "" if test else ", splits: {test: 0.1}"
        stages = f"  raw: {{kind: load, source: {_relative(data, file)}{split}}}"
    if test:
        stages += f"\n  test: {{kind: load, source: {_relative(test, file)}}}"
    return _TEMPLATE.format(
        file=" ".join(file.name.split()),
        name=_scalar(name),
        model=_relative(model, file),
        data=stages,
        test="test" if test else "raw.test",
        cold="  cold: {kind: sft, traces: clean, steps: 40}\n" if has_traces else "",
        start="cold" if has_traces else "base",
        models="base, cold, rl" if has_traces else "base, rl",
    )


def _relative(given: str | Path, recipe: Path) -> str:
    """A path as the recipe has to write it. A hub id or a benchmark's name stays as it is."""
    is_local = Path(given).exists() and not Path(given).is_absolute()
    return _scalar(os.path.relpath(Path(given).resolve(), recipe.resolve().parent) if is_local else str(given))


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"(\.\.)?[A-Za-z/][\w./-]*", text) and text.lower() not in ("null", "true", "false")
    return text if is_plain else json.dumps(text, ensure_ascii=False)
