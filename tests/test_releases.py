"""What each release promised still holds. `releases/freeze.py` wrote its folder, which is never edited."""

import json
import runpy
import tarfile
from pathlib import Path

import pytest

from longthink.flows import plan_recipe, run_recipe, trace_lineage
from support.servers import home, use_workspace  # noqa: F401

RELEASES = Path(__file__).with_name("releases")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("release", sorted(path.name for path in RELEASES.glob("*.*.*"))),
]


def test_no_recipe_key_flag_or_public_name_is_gone(release):
    promised = set((RELEASES / release / "surface.txt").read_text().splitlines())

    assert {"rl: reference.kl", "longthink run --only", "longthink.flows.run_recipe(home)"} < promised
    assert promised - runpy.run_path(RELEASES / "freeze.py")["surface"]() == set()


def test_its_workspace_is_cached_traced_and_trained_on(release, home):  # noqa: F811
    with tarfile.open(RELEASES / release / "workspace.tar.xz") as archive:
        archive.extractall(home, filter="data")
    recipe = json.loads((RELEASES / release / "recipe.json").read_text())

    stored = plan_recipe(recipe).stages
    assert {stage.status for stage in stored.values()} == {"cached"}
    assert {record.stage for record in trace_lineage("cold").made_from} == {"base", "raw"}

    longer = run_recipe(recipe, overrides={"stages.cold.steps": 3}).stages["cold"]
    assert (longer.record.grew_from, longer.metrics["steps"]) == (stored["cold"].record.id, 3)
