"""A step: what an agent publishes."""

from collections.abc import Callable
from datetime import datetime
from enum import StrEnum
from functools import cache
from typing import Annotated, Any, Literal, NotRequired

import jiter
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from stepseal.core.errors import InvalidInput
from stepseal.core.ids import CONTROL_SESSION, MAX_ID_CHARS, keyed_step_id
from stepseal.core.values import MAX_DEPTH, jsonable, parse_time

MAX_STEP_BYTES = 16 * 2**20
_LAST_MICROSECOND = 253_402_300_799_999_999  # The end of year 9999.

Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_CHARS)]
Label = Annotated[str, Field(max_length=1024)]
_Time = Annotated[str, AfterValidator(parse_time), Field(json_schema_extra={"format": "date-time"})]


class StepType(StrEnum):
    """The built-in step types. Any other short name is a custom type."""

    OBSERVATION = "observation"
    REASONING = "reasoning"
    PLANNING = "planning"
    HYPOTHESIS = "hypothesis"
    RETRIEVAL = "retrieval"
    TOOL_CALL = "tool_call"
    TOOL_RESULT = "tool_result"
    EVALUATION = "evaluation"
    DECISION = "decision"
    CONCLUSION = "conclusion"
    ESCALATION = "escalation"
    ERROR = "error"
    RECOMMENDATION = "recommendation"
    HUMAN_DECISION = "human_decision"
    SESSION_END = "session_end"

    @classmethod
    def _missing_(cls, value: object) -> "StepType | None":
        return cls.__members__.get(str(value).upper())


@with_config(ConfigDict(extra="allow"))
class Reasoning(TypedDict, total=False):
    """Why the agent did what it did. Other keys are kept."""

    considerations: list[Any] | str | None
    decision: Any
    confidence: int | float | str | None


class Step(BaseModel):
    """One thing that an agent saw, thought, called or decided.

    session_id, agent_id: the task or conversation, and who is acting in it.
    step_type, content: a `StepType` or a name of your own, and any value.
    metadata: a mapping of your own fields. created_at: when it happened; by default, now.
    idempotency_key or step_id: a repeat with the same one is sealed once.
    stage, name: the part of the workflow, and the tool or model.
    parent_id, tool_call_id: the step that this one follows from, and the call that it makes or answers.
    input, context, output, error: what a call or a decision was given, and what came of it.
    reasoning: text, or `considerations`, `decision` and `confidence`. metrics: tokens, latency and other numbers.
    subject_id, purpose, classification: whose data this is, what for, and how sensitive. Consent depends on them.
    facts: what the step asserts about the subject. provenance: the `version`, `model_id` and other origins.
    """

    model_config = ConfigDict(extra="forbid", defer_build=True)

    session_id: Id
    agent_id: Id
    step_type: Annotated[str, Field(min_length=1, max_length=64, pattern=r"^[^\x00-\x1f\x7f]+$")]
    content: Any
    metadata: dict[Any, Any] | None = None
    created_at: datetime | None = None
    idempotency_key: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    step_id: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_:-]{0,63}$")] | None = None
    stage: Label | None = None
    name: Label | None = None
    parent_id: Label | None = None
    tool_call_id: Label | None = None
    input: Any = None
    context: Any = None
    output: Any = None
    error: str | None = None
    reasoning: Reasoning | str | None = None
    metrics: dict[Any, Any] | None = None
    subject_id: Id | None = None
    purpose: Label | None = None
    classification: Label | None = None
    facts: dict[Any, Any] | None = None
    provenance: dict[Any, Any] | None = None


class PublishedStep(Step):
    """A step as it is on the topic. Fields that this version doesn't know stay in the stored bytes."""

    model_config = ConfigDict(extra="ignore", strict=True, title="Step")

    created_at: _Time | None = None  # type: ignore[assignment]
    v: Literal[1] = 1
    salt: Label | None = None
    logged_at: Annotated[int, Field(ge=0, le=_LAST_MICROSECOND)] | None = None


# Our own words, because a reason is hashed and must not change with the version of a library.
_PROBLEMS = {
    "missing": "is required",
    "string_type": "must be text",
    "string_too_short": "is empty",
    "string_too_long": "is longer than {max_length} characters",
    "string_pattern_mismatch": "must match {pattern}",
    "dict_type": "must be an object",
    "value_error": "{error}",
    "int_type": "must be or hold a number",
    "list_type": "must be or hold a list",
}


@cache
def _validator() -> Callable[[dict[str, Any]], object]:
    """`PublishedStep`'s rules over a plain dict, which takes half the time of making a model."""
    rules: dict[str, Any] = {
        name: field.rebuild_annotation() if field.is_required() else NotRequired[field.rebuild_annotation()]
        for name, field in PublishedStep.model_fields.items()
    }
    shape = with_config(ConfigDict(strict=True))(TypedDict("Step", rules))  # type: ignore[operator]
    return TypeAdapter(shape).validator.validate_python


def check_step(fields: dict[str, Any]) -> None:
    """Refuse plain JSON data that is not a step. The message names fields and never quotes a value."""
    try:
        _validator()(fields)
    except ValidationError as error:
        problems = {
            str(each["loc"][0]): _PROBLEMS.get(each["type"], "is not valid").format_map(each.get("ctx", {}))
            for each in reversed(error.errors())
        }
        if "v" in problems:
            raise InvalidInput("unknown step version: v must be 1") from None
        raise InvalidInput("; ".join(f"{field} {why}" for field, why in sorted(problems.items()))) from None
    if fields["session_id"] == CONTROL_SESSION:
        raise InvalidInput(f"session_id {CONTROL_SESSION} is reserved")
    if (key := fields.get("idempotency_key")) and (step_id := fields.get("step_id")):  # noqa: SIM102
        if step_id != keyed_step_id(fields["session_id"], key):
            raise InvalidInput("give step_id or idempotency_key, not both")


def check_size(body: bytes) -> None:
    if len(body) > MAX_STEP_BYTES:
        raise InvalidInput(f"the step is {len(body):,} bytes; the limit is 16 MiB")


def parse_object(body: bytes) -> dict[str, Any]:
    """Parse only what every JSON reader would see the same way."""
    try:
        fields = jiter.from_json(body, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        raise InvalidInput(_why_not_json(body, str(error))) from None
    if type(fields) is not dict:
        raise InvalidInput("not a JSON object")
    if len(body) - len(body.replace(b"{", b"").replace(b"[", b"")) > MAX_DEPTH:  # Quicker than `count`.
        jsonable(fields)  # Refuses deep nesting, by the same rule as the SDK.
    return fields


def _why_not_json(body: bytes, detail: str) -> str:
    # The wording is ours, not the parser's: it is hashed, and must not quote content.
    try:
        body.decode()
    except UnicodeDecodeError:
        return "not UTF-8"
    if "duplicate key" in detail:
        return "duplicate JSON keys"
    if "recursion limit" in detail:
        return f"a value is nested more than {MAX_DEPTH} levels deep"
    if "hex escape" in detail or "surrogate" in detail:
        return "not JSON: a \\u escape is half of a surrogate pair"
    return "not JSON"
