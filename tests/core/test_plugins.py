import pytest

from longthink.core import InputError
from longthink.core.plugins import Plugin


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, source in files.items():
        (folder / f"{name}.py").write_text(source)
    return folder


def test_the_digest_follows_the_source_and_its_neighbours_but_not_the_path(tmp_path):
    def digest(name, **changes):
        files = {"mine": "from scale import K\ndef f():\n    return K\n", "scale": "K = 1\n", **changes}
        return Plugin.parse("mine:f", write(tmp_path / name, **files)).source_digest()

    assert digest("here") == digest("moved", unrelated="x = 1\n")
    assert digest("here") != digest("edited", scale="K = 2\n")


def test_an_edited_file_loads_afresh(tmp_path):
    for value in (1, 2):
        assert Plugin.parse("mine.py:f", write(tmp_path, mine=f"def f():\n    return {value}\n")).load()() == value


@pytest.mark.parametrize(
    ("name", "message"),
    [("mine", "does not name"), ("absent:f", "no Python source"), ("mine:g", "does not define"), ("bad:f", "bad.py:2")],
)
def test_a_wrong_name_is_refused_with_its_place(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        Plugin.parse(name, write(tmp_path, mine="def f(): ...\n", bad="f = 1\ndef\n"))
