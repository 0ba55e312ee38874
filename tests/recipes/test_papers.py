"""The paper recipes at their tiny size, run for real. They share one workspace, and so their toy base model."""

import shutil
from dataclasses import dataclass, field

import pytest

from longthink.core import Reporter
from longthink.flows import load_recipe, resolve, run_recipe
from longthink.stages import Context
from support.servers import use_workspace  # noqa: F401
from support.training import Run


@dataclass(frozen=True)
class Paper:
    """`techniques` gives, for each technique, the settings of the RL stage that switch it off."""

    techniques: dict[str, dict]
    stage: str = "rl"
    start: str = "base"  # the model in the report that the stage descends from
    least_gain: float = 0.1  # in held-out accuracy over `start`
    # Settings for both sides of one comparison, where a few toy steps would otherwise never meet the technique's case.
    provoked_by: dict[str, dict] = field(default_factory=dict)


WITHIN_NOISE = -0.08  # for a stage of a few steps, whose gain is too small to tell on 48 problems
NO_RESETS = {"reference.reset_every": None, "reference.reset_on_stall": None}
PAPERS = {
    "ulorl": Paper(
        {
            "segments": {"segments": None},
            "pois": {"segments.importance": "sais"},
            "dynamic sampling": {"dynamic_sampling": None},
            "masking": {"loss.mask_mastered": None},
            "token mean": {"loss.reduce": "response"},
        },
        start="wide",
        provoked_by={"dynamic sampling": {"samples": 2, "steps": 4}},
    ),
    "t1": Paper(
        {
            "entropy bonus": {"loss.entropy_bonus": 0},
            "kl": {"reference": None},
            "ema": {"reference.ema": None},
            "penalty": {"reward.bad_text": None},
            "leave-one-out": {"advantage": "dr_grpo"},
        },
        start="cold",
        least_gain=WITHIN_NOISE,
        provoked_by={"penalty": {"max_tokens": 8, "steps": 1}},
    ),
    "rlsp": Paper(
        {
            "length reward": {"reward.length": None},
            "judge": {"reward.judge": None},
            "kl": {"reference": None},
            "critic warm-up": {"critic.warmup": 0},
        },
        start="cold",
        least_gain=0,
    ),
    "cde-grpo": Paper(
        {"perplexity bonus": {"reward.perplexity": None}, "staircase": {"reward.perplexity.schedule": "constant"}}
    ),
    "cde-ppo": Paper({"critic bonus": {"critic.bonus": None}}),
    "r1-zero": Paper(
        {"format reward": {"reward.format": None}, "resets": NO_RESETS, "length stages": {"length_stages": []}},
        provoked_by={"length stages": {"max_tokens": 8, "steps": 5}},
    ),
    "r1": Paper(
        {
            "language reward": {"reward.language": None},
            "helpfulness": {"reward.models.helpfulness.weight": 0},
            "harmlessness": {"reward.models.harmlessness.weight": 0},
        },
        stage="aligned",
        start="tuned",
        least_gain=0,
    ),
    "prorl": Paper(
        {
            "kl": {"reference.kl": 0},
            "resets": NO_RESETS,
            "clip-higher": {"loss.clip_high": None},
            "dynamic sampling": {"dynamic_sampling": None},
        },
        provoked_by={"clip-higher": {"optimizer.lr": 0.003, "updates": 4, "steps": 2, "length_stages": []}},
    ),
    "minimax-m1": Paper(
        {
            "cispo": {"loss": {"kind": "clip", "reduce": "token", "clip_high": 4}},
            "overlong penalty": {"reward.overlong": None},
            "repetition stop": {"stop_repetition": None},
            "length stages": {"length_stages": []},
        },
        start="cold",
        least_gain=WITHIN_NOISE,
        provoked_by={
            "cispo": {"optimizer.lr": 0.003, "updates": 4},  # it differs from the clip only where that acts
            "repetition stop": {"stop_repetition": {"tokens": 2, "probability": 0.9}},
        },
    ),
    "full": Paper(
        {
            "edge": {"edge": None},
            "perplexity bonus": {"reward.perplexity": None},
            "segments": {"segments": None},
            "masking": {"loss.mask_mastered": None},
        },
        start="tuned",
    ),
}
TECHNIQUES = [(name, technique) for name, paper in PAPERS.items() for technique in paper.techniques]
SIZES = {"steps", "prompts", "samples", "updates", "max_tokens", "resources", "checkpoints", "validation"}


def rl_stage(name, changes=None, size="tiny"):
    stage = PAPERS[name].stage
    overrides = {f"stages.{stage}.{setting}": value for setting, value in (changes or {}).items()}
    return load_recipe(name, size=size, overrides=overrides).stages[stage]


def choices(value):
    """Which settings are on, and which choices are made, whatever the numbers and the models."""
    if isinstance(value, dict):
        left_out = {*SIZES, "judge", "reset_every", "avoid", "router_replay"}  # the last is for a mixture of experts
        return {name: choices(item) for name, item in value.items() if name not in left_out}
    return bool(value) if isinstance(value, int | float | list) else value


@pytest.mark.parametrize("name", PAPERS)
def test_the_tiny_size_keeps_the_papers_algorithm(name):
    tiny, paper = rl_stage(name), rl_stage(name, size=None)

    assert choices(tiny.config.model_dump()) == choices(paper.config.model_dump())


@pytest.fixture(scope="module")
def run_tiny(use_workspace, tmp_path_factory):  # noqa: F811
    results = {}

    def run(name):
        if name in ("rlsp", "prorl") and not shutil.which("bwrap"):
            pytest.skip("its code problems need bubblewrap")
        if name not in results:
            results[name] = run_recipe(name, size="tiny")
        return results[name]

    with pytest.MonkeyPatch.context() as monkeypatch:
        use_workspace(monkeypatch, tmp_path_factory.mktemp("papers"))
        yield run


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPERS)
def test_a_paper_runs_end_to_end_and_improves_on_its_start(run_tiny, name):
    paper, scores = PAPERS[name], run_tiny(name).stages["report"].metrics

    before, after = (scores[model]["toy.test"]["accuracy"] for model in (paper.start, paper.stage))

    assert after - before > paper.least_gain


def gradient_norms(history):
    return {row["step"]: row.get("grad_norm", 0) for row in history}


class Diverged(BaseException):
    pass


class Follower(Reporter):
    """Ends a run at the first step whose gradient is not the expected one."""

    def __init__(self, expected, tolerance):
        super().__init__()
        self.expected, self.tolerance = expected, tolerance

    def metrics(self, step, values):
        if values.get("grad_norm", 0) != pytest.approx(self.expected[step], rel=self.tolerance, abs=0):
            raise Diverged


def train(name, changes, folder, report):
    node = rl_stage(name, changes)
    inputs = {text: resolve(f"{name}:{text}").artifact for text in node.links}
    context = Context.under(folder, inputs, node.config.resources)
    context.report = report
    node.stage.run(node.config, inputs, context)
    return gradient_norms(Run(context.out, {}).history)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "technique"), TECHNIQUES)
def test_switching_a_technique_off_changes_the_gradient(run_tiny, name, technique, tmp_path):
    """It fails if the recipe has the technique off already, or if the code ignores it."""
    paper = PAPERS[name]
    with_it = gradient_norms(Run(run_tiny(name).stages[paper.stage].path, {}).history)
    provoking = paper.provoked_by.get(technique, {})
    if provoking:
        with_it = train(name, provoking, tmp_path / "on", Reporter())
    # Another formula for the same gradient would differ by rounding. Elsewhere, an idle technique changes no bit.
    tolerance = 1e-3 if technique == "cispo" else 0

    with pytest.raises(Diverged):
        train(name, {**provoking, **paper.techniques[technique]}, tmp_path / "off", Follower(with_it, tolerance))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ulorl", "cde-ppo"])
def test_with_nothing_switched_off_the_gradient_stays(run_tiny, name, tmp_path):
    stored = gradient_norms(Run(run_tiny(name).stages["rl"].path, {}).history)

    assert train(name, {}, tmp_path, Follower(stored, tolerance=0)) == stored
