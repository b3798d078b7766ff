import json
from collections import Counter

import pytest


@pytest.mark.parametrize(
    ("pattern", "counts", "spans"),
    [
        ("chat/tau2-*", (50, 581, 581), 0),
        ("chat/swe-*", (1, 11, 11), 0),
        ("chat/mini-*", (1, 0, 0), 0),
        ("chat/openhands-*", (1, 6, 5), 0),
        ("anthropic/*", (4, 5, 5), 0),
        ("atif/*", (4, 2, 10), 0),
        ("logs/audit-*", (2, 2, 1), 0),
        ("logs/decision-*", (2, 0, 0), 0),
        ("otlp/otel-proto-*", (0, 0, 0), 1),
        ("otlp/openinference-*", (1, 0, 0), 18),
        ("otlp/kagent-*", (1, 1, 1), 86),
        ("otlp/*_genai_live*", (1, 5, 5), None),
        ("otlp/*_openinference_live*", (1, 4, 4), None),
        ("otlp/pydantic*", (1, 1, 1), None),
    ],
)
def test_public_files_give_their_known_counts_and_the_same_ids_each_time(read, data, pattern, counts, spans):
    paths = sorted(data.glob(pattern))
    files = [read(path) for path in paths]
    assert [(file.ids, file.problems) for file in files] == [(read(path).ids, []) for path in paths]
    ids = [each for file in files for each in file.ids]
    types = Counter(each for file in files for each in file.types)
    assert len(set(ids)) == len(ids)
    assert (len({session for session, _ in ids}), types["tool_call"], types["tool_result"]) == counts
    assert paths and spans in (None, sum(file.findings.spans for file in files))


@pytest.mark.parametrize(
    ("name", "messages_of", "count"),
    [
        ("tau-airline-gpt4o.json", lambda runs: [each for run in runs for each in run["traj"]], 5308),
        ("tau2-*", lambda file: [each for run in file["simulations"] for each in run["messages"]], 1320),
        ("swe-*", lambda file: file["history"], 24),
        ("mini-*", list, 22),
    ],
)
def test_the_text_of_every_message_is_kept_in_order(read, data, name, messages_of, count):
    [path] = (data / "chat").glob(name)
    messages = messages_of(json.loads(path.read_text("utf-8")))
    contents = (step["content"] for step in read(path).steps)
    assert len(messages) == count
    assert all(each["content"] in contents for each in messages if each.get("content"))


def test_no_thinking_block_or_atif_step_is_lost(read, data):
    def keys(pattern):
        return Counter(key for path in data.glob(pattern) for step in read(path).steps for key in step["metadata"])

    anthropic = keys("anthropic/*")
    assert (anthropic["thinking"], anthropic["redacted"], keys("atif/*")["atif_step"]) == (5, 2, 23)
