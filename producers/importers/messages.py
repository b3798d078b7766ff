"""The names that `otlp` still takes from here."""

from typing import Any

from stepseal.producers.dialects.fields import as_text
from stepseal.producers.dialects.messages import message_steps
from stepseal.producers.dialects.steps import Draft, conclude, name_tool, part_step
from stepseal.producers.dialects.tools import read_call, read_result

__all__ = ["Draft", "as_text", "conclude", "message_steps", "name_tool"]


def call_step(call: Any) -> Draft:
    return part_step(read_call(call))


def result_step(result: dict[str, Any]) -> Draft:
    return part_step(read_result(result))
