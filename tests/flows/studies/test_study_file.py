"""Reading a study, and what it would run. Nothing runs."""

import pytest

from longthink.core import InputError
from longthink.flows import plan_recipe
from longthink.flows.studies.graph import Joined, join
from longthink.flows.studies.loader import load_study
from longthink.flows.studies.planner import StudyPlanner
from longthink.infra.workspace import Workspace
from support.commands import call, call_json
from support.garbled_yaml import mutations

RECIPE = """\
seed: 7
stages:
  base: {kind: new_model, layers: 1, width: 32}
  data: {kind: load, generate: digit_sum, count: 50, splits: {test: 10}}
  cold: {kind: sft, traces: data, steps: 2}
  rl: {kind: rl, model: cold, problems: data, steps: 4, max_tokens: 16, checkpoints: {every: 2}}
  report: {kind: evaluate, models: [rl], benchmarks: [data.test], max_tokens: 16}
  long: {kind: extend_context, model: rl, factor: 2}
"""
HEAD = """\
recipe: base.yaml
seeds: 2
shared: [cold]
measures:
  accuracy: {stage: report, metric: rl.data.test.accuracy}
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    """What it is given starts at line 6."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LONGTHINK_HOME", str(tmp_path / "home"))
    (tmp_path / "base.yaml").write_text(RECIPE)

    def write(text, head=HEAD):
        (tmp_path / "trial.yaml").write_text(head + text)
        return "trial.yaml"

    return write


def test_shared_and_equal_stages_are_planned_once_and_unneeded_ones_never(study, capsys, tmp_path):
    file = study("arms:\n  plain:\n  same: {set: {stages.rl.samples: 8}}\n  zero: {set: {stages.rl.model: base}}\n")

    stages = call_json(capsys, "study", file, "--dry-run", "--seeds", "[3]")["stages"]

    assert {name: stage["runs"] for name, stage in stages.items()} == {
        "base": 3,
        "data": 3,
        "cold": 2,
        "plain/seed3/rl": 2,
        "plain/seed3/report": 2,
        "zero/seed3/rl": 1,
        "zero/seed3/report": 1,
    }
    assert not (tmp_path / "home").exists()


def test_shared_stages_have_the_keys_of_the_plain_recipe_and_the_others_the_seed(study):
    joined = join(load_study(study("arms: {plain: {}}\n")), ["plain"])

    planned, plain = StudyPlanner(joined, Workspace(), None).plan(), plan_recipe("base.yaml")

    assert [planned.stages[f"plain/{name}"].key for name in ("base", "data")] == [
        plain.stages[name].key for name in ("base", "data")
    ]
    assert [node.config.seed for node in joined.recipe.stages.values()] == [7, 7, 7, 0, 0, 1, 1]


SIZED = """\
arms: {plain: {}, wide: {set: {stages.rl.samples: 16}}}
sizes:
  small:
    seeds: [5]
    arms: {plain: {}, narrow: {set: {stages.rl.samples: 2}}}
  wrong: {seds: 1}
"""


def test_a_size_replaces_the_studys_keys_whole(study, capsys):
    planned = call_json(capsys, "study", study(SIZED), "--size", "small", "--dry-run")

    assert (planned["study"], planned["arms"], planned["seeds"]) == ("trial-small", ["plain", "narrow"], [5])
    assert list(load_study("trial.yaml").arms) == ["plain", "wide"]


@pytest.mark.parametrize(
    ("size", "place", "text"), [("smal", "trial.yaml:[78]", "`small`"), ("wrong", "trial.yaml:11", "`seeds`")]
)
def test_a_size_that_is_unknown_or_faulty_is_refused_at_its_line(study, size, place, text):
    with pytest.raises(InputError, match=place) as refusal:
        load_study(study(SIZED), size=size)
    assert text in refusal.value.fix


def test_a_study_with_no_sizes_takes_its_recipes(study, tmp_path):
    (tmp_path / "base.yaml").write_text(RECIPE + "sizes: {long: {stages: {rl: {steps: 9}}}}\n")

    sized = load_study(study("arms: {plain: {}}\n"), size="long")

    assert sized.arms["plain"].recipes[0].stages["rl"].config.steps == 9


def test_a_grid_is_crossed_with_the_arms_and_paired_cell_by_cell(study):
    text = "arms:\n  a: {}\n  b: {against: a, set: {stages.rl.steps: 9, stages.rl.prompts: 3}}\n"
    grid = "grid: {stages.rl.optimizer.lr: [0.1, 0.2], stages.cold.optimizer.lr: [1], stages.rl.samples: [4]}\n"

    loaded = load_study(study(text + grid), overrides=["stages.rl.steps=5"])

    cell = "rl.optimizer.lr={},cold.optimizer.lr=1,samples=4".format
    assert {name: arm.against for name, arm in loaded.arms.items()} == {
        f"a,{cell(0.1)}": None,
        f"a,{cell(0.2)}": f"a,{cell(0.1)}",
        f"b,{cell(0.1)}": f"a,{cell(0.1)}",
        f"b,{cell(0.2)}": f"a,{cell(0.2)}",
    }
    config = loaded.arms[f"b,{cell(0.2)}"].recipes[1].stages["rl"].config
    assert (config.optimizer.lr, config.samples, config.prompts, config.steps) == (0.2, 4, 3, 5)
    assert loaded.choose(["b"]) == list(loaded.arms)[2:]


def test_a_chosen_arm_brings_the_arm_that_it_is_matched_to(study):
    loaded = load_study(study("match: tokens\ncontrol: c\narms: {a: {against: b}, b: {}, c: {}, d: {match: null}}\n"))

    assert (loaded.choose(["a"]), loaded.choose(["d"])) == (["a", "b", "c"], ["d"])


def variants_of(file, arms=()):
    loaded = load_study(file, seeds=[0])
    joined = join(loaded, loaded.choose(arms))
    return {name: joined.variants[name].label for name in joined.recipe.stages if name in joined.variants}


def test_arms_that_differ_outside_the_key_are_set_apart_wherever_a_model_runs(study):
    file = study("set: {resources.threads: 1}\ngrid: {resources.precision: [fp32, bf16]}\n")

    expected = {
        f"precision={precision}/{stage}": f'resources.precision="{precision}"'
        for precision in ("fp32", "bf16")
        for stage in ("base", "cold", "seed0/rl", "seed0/report")
    }
    assert variants_of(file) == expected
    assert variants_of(file, ["precision=bf16"]) == {name: text for name, text in expected.items() if "bf16" in name}
    assert "data" in join(load_study(file), ["precision=fp32"]).recipe.stages  # it runs no model, and stays shared


def test_only_the_stage_that_differs_outside_the_key_is_set_apart(study):
    arms = """arms:
      plain: {}
      same: {set: {stages.rl.resources.micro_batch_tokens: 1024}}
      small: {set: {stages.rl.resources.micro_batch_tokens: 64}}
      keyed: {set: {stages.rl.resources.micro_batch_tokens: 32, stages.rl.samples: 4}}
    """

    assert variants_of(study(arms)) == {
        "plain/seed0/rl": "resources.micro_batch_tokens=1024",
        "small/seed0/rl": "resources.micro_batch_tokens=64",
    }


def test_a_setting_whose_change_reuses_a_result_also_sets_arms_apart(study):
    found = variants_of(study("grid: {stages.rl.checkpoints.every: [1, 2]}\n"))

    assert found == {"every=1/seed0/rl": "checkpoints.every=1", "every=2/seed0/rl": "checkpoints.every=2"}


def test_two_servers_with_one_model_name_are_set_apart(study):
    served = "set: {models.served.server: {url: 'http://a/v1', model: m}, stages.report.models: [rl, served]}\n"

    found = variants_of(study(served + "arms: {a: {}, b: {set: {models.served.server.url: 'http://me:secret@b/v1'}}}"))

    assert list(found) == ["a/seed0/report", "b/seed0/report"]
    assert found["b/seed0/report"].endswith('url="http://***@b/v1"')


def test_jobs_divide_the_cores(study, monkeypatch):
    monkeypatch.setattr("longthink.infra.process.machine.count_cores", lambda: 8)
    joined = join(load_study(study("arms: {plain: {}}\n")), ["plain"])

    threads = [StudyPlanner(joined, Workspace(), jobs).placement("plain/cold").threads for jobs in (None, 2, 3, 20)]

    assert threads == [8, 4, 2, 1]


def test_an_arm_may_have_its_own_recipe_and_measure(study, tmp_path):
    (tmp_path / "other.yaml").write_text("extends: base.yaml\nstages: {report: {models: [cold]}}")
    own = "{recipe: other.yaml, measures: {accuracy: {metric: cold.data.test.accuracy}}}"

    arms = load_study(
        study(f"  loss: {{stage: rl, metric: loss, last: 2, arms: [a]}}\narms: {{a: {{}}, b: {own}}}")
    ).arms

    assert [list(arm.measures) for arm in arms.values()] == [["accuracy", "loss"], ["accuracy"]]
    assert list(arms["b"].recipes[0].stages) == ["base", "data", "cold", "report"]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("arms:\n  a: {}\n  b:\n    set: {stages.rl.sampels: 2}", 9, "arm `b`: stages.rl has no setting `sampels`"),
        ("arms:\n  a: {}\n  b: {set: {stages.rl.samples: 1}}", 8, "arm `b`: base.yaml:6: stages.rl: `grpo` compares"),
        ("arms:\n  a: {sett: {}}", 7, "Did you mean `set`?"),
        ("arms:\n  a: {recipe: nowhere.yaml}", 7, "neither a recipe file"),
        ("arms:\n  plain: {}\n  b: {against: plane}", 8, "Did you mean `plain`?"),
        ("arms:\n  a: {against: a}", 7, "against itself"),
        ("arms:\n  a: {match: tokens}", 7, "is a control"),
        ("match: tokens\narms:\n  a: {against: b}\n  b: {}", 8, "matched in a cycle"),
        ("arms: {a: {}}\ncontrol: z", 7, "There is no arm `z`"),
        ("grid:\n  stages.rl.samples: [2, 2]", 6, "has `samples=2` twice"),
        ("grid:\n  stages.rl.samples:\n  - 2\n  - none", 9, "cannot be 'none'"),
        ("  b: {stage: reprot, metric: x}\narms: {a: {}}", 6, "Did you mean `report`?"),
        ("  b: {stage: report, metric: rl.test.accuracy}\narms: {a: {}}", 6, "mean `rl.data.test.accuracy`?"),
        ("  b: {stage: report, metric: x, last: 2}\narms: {a: {}}", 6, "has no curves"),
        ("  b: {stage: rl, metric: x, arms: [z]}\narms: {a: {}}", 6, "There is no arm `z`"),
        ("arms:\n  a: {}\n  b: {match: tokens, measures: {accuracy: {stage: cold}}}", 8, "no `rl` stage"),
        ("set: {stages.report.models: [rl, rl@2]}\narms: {a: {}, b: {match: tokens}}", 6, "last step is not known"),
        ("grid: {" + ", ".join(f"k{n}: [0, 1]" for n in range(90)) + "}", 6, "over 10,000 cells"),
        ("", 1, "has no arms"),
    ],
)
def test_a_mistake_is_named_with_its_line_in_the_study(study, text, line, message):
    with pytest.raises(InputError) as error:
        load_study(study(text))

    assert error.value.place == f"trial.yaml:{line}"
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "1,1"], "listed twice"),
        (["--seeds", "0"], "cannot be 0"),
        (["--seeds", "9" * 30], "may have 10,000 runs"),
        (["--seeds", "few"], "cannot be `few`"),
        (["--jobs", "0"], "cannot be 0"),
        (["--arm", "z"], "no arm `z`"),
        (["--out", "base.yaml"], "not a folder"),
        (["--set", "stages.rl.stepz=1"], "--set stages.rl.stepz"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(study, capsys, tmp_path, arguments, message):
    status, _, errors = call(capsys, "study", study("arms: {a: {}}"), *arguments)

    assert (status, message in errors) == (2, True), errors
    assert not (tmp_path / "home").exists()


@pytest.mark.slow
def test_a_garbled_study_loads_or_is_an_input_error(study):
    text = HEAD + "arms:\n  a: {}\n  b: {against: a, match: tokens, set: {stages.rl.steps: 9}}\ngrid: {seed: [1]}\n"
    outcomes = set()
    for garbled in mutations(text, count=60):
        try:
            outcomes.add(type(join(load_study(study(garbled, head=""), seeds=1), [])))
        except InputError as error:
            outcomes.add(type(error))

    assert outcomes == {Joined, InputError}


def test_the_bundled_studies_are_listed_without_their_recipes(study, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("longthink.flows.recipe.catalog.BUNDLED_STUDIES", tmp_path)
    (tmp_path / "base.yaml").rename(tmp_path / "_base.yaml")
    study("description: A trial.\narms: {a: {}}", HEAD.replace("base.yaml", "_base.yaml"))

    listed = call_json(capsys, "study")["studies"]

    assert {name: facts["description"] for name, facts in listed.items()} == {"trial": "A trial."}
    assert load_study("trial").seeds == [0, 1]
