"""The bundled recipes, run for real. They share one workspace, and so their toy base model."""

import shutil
from pathlib import Path
from statistics import fmean

import pytest

from longthink.flows import load_recipe, run_recipe
from support.servers import use_workspace  # noqa: F401
from support.training import Run

EXAMPLES = Path(__file__).parents[2] / "examples"
# For each paper, the RL stage to look at and metrics that are non-zero only if its techniques really acted.
PAPERS = {
    "ulorl": ("rl", ["masked", "token_age", "in_flight"]),
    "t1": ("rl", ["kl", "entropy"]),
    "rlsp": ("rl", ["critic/loss", "reward/length", "reward/judge", "kl"]),
    "cde-grpo": ("rl", ["reward/perplexity"]),
    "cde-ppo": ("rl", ["critic/bonus"]),
    "r1-zero": ("rl", ["reward/format", "reference_reset", "max_tokens"]),
    "r1": ("aligned", ["reward/language", "reward/helpfulness", "reward/harmlessness", "reference_reset"]),
    "prorl": ("rl", ["reference_reset", "kl", "validation/accuracy"]),
    "minimax-m1": ("rl", ["reward/overlong", "max_tokens"]),
    "full": ("rl", ["edge_share", "reward/perplexity", "token_age", "masked"]),
}
SIZES = {"steps", "prompts", "samples", "updates", "max_tokens", "resources", "checkpoints", "validation"}


@pytest.fixture(scope="module")
def workspace(use_workspace, tmp_path_factory):  # noqa: F811
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield use_workspace(monkeypatch, tmp_path_factory.mktemp("recipes"))


def techniques(value):
    """Which settings are on, and which choices are made, whatever the numbers and the models."""
    if isinstance(value, dict):
        return {
            name: techniques(item)
            for name, item in value.items()
            if name not in {*SIZES, "judge", "reset_every", "avoid"}
        }
    return bool(value) if isinstance(value, int | float | list) else value


@pytest.mark.parametrize("name", PAPERS)
def test_the_tiny_size_keeps_the_papers_algorithm(name):
    paper, tiny = (load_recipe(name, size=size).stages[PAPERS[name][0]].config.model_dump() for size in (None, "tiny"))
    assert techniques(tiny) == techniques(paper)


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPERS)
def test_each_paper_runs_end_to_end_at_tiny_size(workspace, name):
    if name in ("rlsp", "prorl") and not shutil.which("bwrap"):
        pytest.skip("its code problems need bubblewrap")
    stage, signs = PAPERS[name]
    result = run_recipe(name, size="tiny")
    trained = Run(Path(result.stages[stage].path), {})
    assert [sign for sign in ["grad_norm", *signs] if not any(trained.series(sign))] == []
    assert result.stages["report"].metrics[stage]["toy.test"]["accuracy"] > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_rl_alone_adds_ten_points_to_tiny(workspace, seed):
    scores = run_recipe("tiny", overrides={"seed": seed}).stages["report"].metrics
    assert scores["rl"]["raw.test"]["accuracy"] - scores["tuned"]["raw.test"]["accuracy"] >= 0.10


@pytest.mark.slow
def test_the_example_of_each_kind_of_plug_in_takes_effect(workspace):
    trained = Run(Path(run_recipe(EXAMPLES / "plugins/recipe.yaml", until="rl").stages["rl"].path), {})
    rows = trained.rollouts()
    assert {int(row["question"][0]) % 2 for row in rows} == {0}
    assert {row["reward/outcome"] for row in rows if row["step"] <= 5} == {0, 0.5, 1}
    assert {row["reward/shows_work"] for row in rows} == {0, 0.1}
    assert min(trained.series("loss")) > 0  # GRPO's would be 0
    assert fmean(trained.series("accuracy")[-3:]) > fmean(trained.series("accuracy")[:3])
