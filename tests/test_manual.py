"""Everything that the README and docs/ show is parsed, and run unless docs/contributing.md says why not."""

import argparse
import csv
import json
import re
import runpy
import shutil
import subprocess
from itertools import combinations_with_replacement
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from longthink.cli.main import COMMANDS, _parser
from longthink.core import InputError
from longthink.flows import load_recipe, run_recipe
from longthink.flows.recipe.settings import RecipeSettings
from longthink.flows.studies.loader import load_study
from longthink.stages import find_stage
from longthink.stages.kinds import KINDS
from support.commands import call
from support.manual import PAGES, ROOT, Block, anchors, blocks, inline, table
from support.servers import use_workspace  # noqa: F401
from support.wheel import FOLDERS, PROJECT, build_wheel, install_wheel

ONLY_PARSED = " ".join(row[0] for row in table(ROOT / "docs/contributing.md", "only parsed"))
PARSED_PAGES = [ROOT / "docs" / link for link in re.findall(r"\]\((.*?)\)", ONLY_PARSED)]
PARSED_COMMANDS = re.findall(r"`(.*?)`", ONLY_PARSED)
# A folder wins over a hub id, so a toy model stands in for each.
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "old", "new"]
TOP_LEVEL = {field.alias or name for name, field in RecipeSettings.model_fields.items()}
SMALLEST = {"steps": 2, "prompts": 2, "samples": 2, "max_tokens": 8}


def every(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    """With the data files that the manual takes a reader to have."""
    folder = tmp_path / "my-reasoner"
    (folder / "benchmarks").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("LONGTHINK_BENCHMARKS", str(folder / "benchmarks"))
    rows = [
        {
            "question": "+".join(map(str, terms)),
            "answer": str(sum(terms)),
            "reasoning": f"{sum(terms[:2])}+{sum(terms[2:])}",
        }
        for terms in combinations_with_replacement(range(8), 4)
    ]
    files = {"problems.csv": rows[:30], "train.csv": rows[8:], "train.jsonl": rows[8:], "test.csv": rows[:8]}
    files |= dict.fromkeys(
        ["test.jsonl", *(f"benchmarks/{name}.jsonl" for name in ("gsm8k", "aime24", "math500"))], rows[:8]
    )
    files["responses.jsonl"] = [{"response": "\\boxed{9}", "answer": answer} for answer in ("9", "-9")]
    for name, content in files.items():
        with open(name, "w") as file:
            if name.endswith(".csv"):
                csv.writer(file).writerows([content[0], *(row.values() for row in content)])
            else:
                file.writelines(json.dumps(row) + "\n" for row in content)


def add_files_of(page):
    """The files that its blocks hold, and empty stand-ins for those that they only name."""
    for block in blocks(page):
        if block.file:
            Path(block.file).write_text(block.text)
    text = "".join(block.text for block in blocks(page) if block.language == "yaml")
    for name in re.findall(r"source: ([\w-]+\.\w+)", text):
        Path(name).touch()
    for name, function in re.findall(r"\b(\w+\.py):(\w+)", text):
        with open(name, "a") as file:
            file.write(f"\n{function} = globals().get('{function}')\n")


def parse_command(words):
    match words:
        case ["longthink", *arguments]:
            args = _parser(arguments[0]).parse_args(arguments)
            # A file that the page does not show, or a placeholder, is the reader's own.
            name = getattr(args, "recipe", None) or getattr(args, "study", None) or ""
            name = str(ROOT / name) if name.startswith("examples/") else name
            if Path(name).is_file() or re.fullmatch(r"[a-z][\w-]*", name):
                if args.command == "study":
                    load_study(name, overrides=args.set, size=args.size)
                else:
                    load_recipe(name, size=args.size, overrides=args.set)
        case ["python", script, *arguments] if script.endswith(".py"):
            parse_script(ROOT / script, arguments)
        case ["pytest", *arguments]:
            assert all((ROOT / name.partition("::")[0]).exists() for name in arguments if name.startswith("tests/"))
        case ["pip", "install", target] if target.startswith("."):
            assert set(re.findall(r"\w+", target)) <= PROJECT["project"]["optional-dependencies"].keys()
        case [program, *_] if (ROOT / program.partition("/")[0]).is_dir() and re.match(r"[\w.]+/", program):
            assert program.startswith(".venv/") or (ROOT / program).is_file()


def parse_script(script, arguments):
    """Runs it as far as its own parser's verdict."""
    assert script.is_file()
    if not arguments:
        return
    assert "parse_args(" in script.read_text()
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *_):
        parse(parser, arguments)
        raise StopIteration

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration):
        patch.syspath_prepend(script.parent)
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        runpy.run_path(str(script), run_name="__main__")


def parse_yaml(block):
    """A whole recipe or study goes through its loader, and a few lines of one through their config."""
    for text in re.split(r"(?m)^(?=verifier:)", block.text):  # alternatives, one to a line
        written = YAML(typ="safe").load(text) or {}
        if written.keys() & {"arms", "grid"}:
            Path("shown.yaml").write_text(text)
            load_study("shown.yaml")
        elif is_whole(written):
            load_recipe(with_a_model(written))
        else:
            for key, value in written.items():
                if key in TOP_LEVEL:
                    RecipeSettings.model_validate({key: value, "stages": {}})
                elif isinstance(value, dict) and value.get("kind") in KINDS:
                    find_stage(value.pop("kind")).config.model_validate(value)
                else:
                    find_stage("rl").config.model_validate({"problems": "raw", "steps": 1, key: value})


def is_whole(written):
    return bool(written.keys() & {"stages", "extends"})


def with_a_model(written):
    return written if "extends" in written or "base" in written["stages"] else {"model": MODELS[0], **written}


def run_shrunk(written):
    if "tiny" in written.get("sizes", {}):
        return run_recipe(written, size="tiny")
    overrides = {
        f"stages.{name}.{setting}": value
        for name, node in load_recipe(written).stages.items()
        for setting, value in SMALLEST.items()
        if hasattr(node.config, setting)
    }
    return run_recipe(written, overrides=overrides)


def is_run(words):
    line = " ".join(words)
    is_excused = any(f"{line} ".startswith(f"{start} ") for start in PARSED_COMMANDS)
    return words[0] == "longthink" and not is_excused and "://" not in line


@pytest.mark.slow
@every([page for page in PAGES if blocks(page)])
def test_every_block_parses(page):
    add_files_of(page)
    for block in blocks(page):
        if block.language == "yaml":
            parse_yaml(block)
        elif block.language == "python":
            compile(block.text, page.name, "exec")
        else:
            assert block.script() or not re.search(r"(?m)^longthink ", block.text), "mark the block as `sh`"
            subprocess.run(["bash", "-n"], input=block.script(), text=True, check=True)
            for words in block.commands():
                parse_command(words)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "python bootstrap.py longthink run tiny --untill rl"),
        ("sh", "A=1 longthink run tiny \\\n  --set stages.rl.stepz=2  # a comment"),
        ("console", "$ longthink doctor && longthink run tinny > log"),
        ("sh", "python benchmarks/overhead.py --repeats many"),
        ("sh", "pip install '.[s4]'"),
        ("yaml", "rl: {kind: rl, problems: raw, stepz: 2}"),
        ("yaml", "resources: {rankz: 2}"),
        ("yaml", "verifier: {strict: true}\nverifier: {strikt: true}"),
        ("yaml", "stages: {clean: {kind: clean, problems: raw}}"),
    ],
)
def test_a_mistake_in_a_block_is_found(language, text):
    block = Block(language, text)
    with pytest.raises((SystemExit, InputError, ValueError, AssertionError)):
        parse_yaml(block) if language == "yaml" else list(map(parse_command, block.commands()))


@pytest.mark.slow
@every(PAGES)
def test_commands_in_the_prose_have_real_flags_and_links_lead_somewhere(page, capsys):
    for code in inline(page, "code_inline"):
        if named := re.match(r"longthink ([a-z]+)", code.content):
            assert named[1] in COMMANDS
            with pytest.raises(SystemExit):
                call(capsys, named[1], "--help")
            flags = re.compile(r"--[a-z][\w-]*").findall
            assert set(flags(code.content)) <= set(flags(capsys.readouterr().out)), code.content
    for link in [*inline(page, "link_open"), *inline(page, "image")]:
        name, _, anchor = (target := link.attrs.get("href") or link.attrs["src"]).partition("#")
        if "://" not in name:
            file = page.parent / name if name else page
            assert file.exists() and (not anchor or anchor in anchors(file)), target


def test_the_readme_links_every_page():
    linked = {link.attrs["href"].partition("#")[0] for link in inline(PAGES[0], "link_open")}

    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= linked


def test_every_variable_that_the_manual_names_is_read():
    def variables(files):
        return {name for file in files for name in re.findall(r"\bLONGTHINK_[A-Z_]+", file.read_text())}

    code = [file for folder in (*FOLDERS.values(), "tests", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    assert {"LONGTHINK_HOME"} < variables(PAGES) <= variables(code)


def test_the_manual_lists_the_public_api():
    public = runpy.run_path(ROOT / "tests/test_public_api.py")["PUBLIC"]

    listed = {
        row[0].strip("`"): re.findall(r"`(\w+)`", row[-1]) for row in table(ROOT / "docs/reference/api.md", "package")
    }

    assert {package: sorted(names) for package, names in listed.items()} == {
        package: sorted(names.split()) for package, names in public.items() if names.split()
    }


@pytest.fixture
def workspace(use_workspace, monkeypatch, tmp_path_factory):  # noqa: F811
    """One for all the pages, so that `tiny` trains once."""
    return use_workspace(monkeypatch, tmp_path_factory.getbasetemp() / "manual")


@pytest.mark.slow
def test_tiny_runs_from_the_wheel_among_packages_with_our_folders_names(workspace, tmp_path, monkeypatch):
    site = install_wheel(build_wheel(tmp_path / "wheel"), tmp_path / "venv")
    for package in (site / "verifiers", Path("flows"), Path("stages")):
        package.mkdir()
        (package / "__init__.py").write_text("raise SystemExit('the wrong package was imported')")
    for variable in ("PYTHONPATH", "PREFECT_API_URL", "PREFECT_HOME"):
        monkeypatch.delenv(variable, raising=False)

    def output(program, *arguments):
        done = subprocess.run([tmp_path / "venv/bin" / program, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    asked = "import longthink.flows, longthink.verifiers as v, sys; print(v.__file__, *sys.modules)"
    origin, *modules = output("python", "-c", asked).split()
    places = dict(re.findall(r"(?m)^(Model|Report)[^:]*: (.*)", output("longthink", "run", "tiny")))

    assert Path(origin).is_relative_to(site) and not any("editable" in module for module in modules)
    assert Path(places["Model"], "model.safetensors").exists()
    assert "long is better than base" in Path(places["Report"]).read_text()


@pytest.mark.slow
@every([page for page in PAGES if blocks(page) and page not in PARSED_PAGES])
def test_the_page_runs_from_top_to_bottom(page, workspace, capsys):
    from support.models import save_tiny_model

    for seed, name in enumerate(MODELS):
        save_tiny_model(Path(name), seed)
    shutil.copytree(ROOT / "examples", "examples")
    for block in blocks(page):
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "python":
            exec(block.text, {})
        elif block.language == "yaml" and is_whole(
            written := YAML(typ="safe").load(block.text.partition("\nverifier:")[0])
        ):
            run_shrunk(with_a_model(written))
        for words in filter(is_run, block.commands()):
            status, _, errors = call(capsys, *words[1:])
            assert status == 0, f"{' '.join(words)}\n{errors}"
