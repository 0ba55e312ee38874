from longthink.infra.events import EventTail, FileReporter
from longthink.infra.secrets import redact


def test_a_line_is_read_once_and_only_when_it_is_whole(tmp_path):
    file = tmp_path / "events.jsonl"
    tail = EventTail(file)
    FileReporter(file).metrics(1, {"loss": 0.5})
    with file.open("a") as half:
        half.write('{"event": ')

    assert [event["values"] for event in tail.read()] == [{"loss": 0.5}]
    with file.open("a") as rest:
        rest.write('"note"}\n')
    assert tail.read() == [{"event": "note"}]
    assert tail.read() == []


def test_credentials_are_removed_at_any_depth_and_ordinary_text_is_not(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789abcdef")
    monkeypatch.setenv("OPENAI_API_KEY", "EMPTY")
    given = {
        "a": ["https://me:pw@host/v1?api_key=abc&x=1"],
        "b": "sent hf_0123456789abcdef",
        "c": "EMPTY rl@300",
        "d": 1,
    }

    assert redact(given) == {"a": ["https://***@host/v1?api_key=***&x=1"], "b": "sent ***", "c": "EMPTY rl@300", "d": 1}
