"""After a change to `PublishedStep`, `python -m tests.languages.test_schema` writes the schema again."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from stepseal import InvalidInput
from stepseal.core.ids import CONTROL_SESSION
from stepseal.core.step import PublishedStep, check_step
from stepseal.producers.publishers.outgoing import prepare
from tests.sites import step

PATH = Path(__file__).parents[2] / "docs" / "step.schema.json"


def generated():
    schema = {"$schema": Draft202012Validator.META_SCHEMA["$id"], **PublishedStep.model_json_schema()}
    schema["properties"]["session_id"]["not"] = {"const": CONTROL_SESSION}
    return schema


def test_the_published_schema_is_the_model_that_the_sequencer_checks():
    Draft202012Validator.check_schema(generated())
    assert json.loads(PATH.read_text("utf-8")) == generated()


@pytest.mark.parametrize(
    ("fields", "valid"),
    [
        (step(), True),
        (step(content=None, unknown_field=1, reasoning={"confidence": "low", "own": []}), True),
        (json.loads(prepare(step(created_at=0, metadata={"a": 1}, idempotency_key="k")).body), True),
        ({"session_id": "s", "agent_id": "a", "step_type": "t"}, False),
        (step(session_id=7), False),
        (step(session_id=CONTROL_SESSION), False),
        (step(agent_id="x" * 257), False),
        (step(metadata=[]), False),
        (step(step_id="a.b"), False),
        (step(v=2), False),
    ],
)
def test_the_schema_and_the_sequencer_give_the_same_verdict(fields, valid):
    assert Draft202012Validator(json.loads(PATH.read_text("utf-8"))).is_valid(fields) == valid
    if valid:
        check_step(fields)
    else:
        with pytest.raises(InvalidInput):
            check_step(fields)


if __name__ == "__main__":
    PATH.write_text(json.dumps(generated(), indent=2) + "\n", "utf-8")
