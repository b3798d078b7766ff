"""What agent frameworks hand to a tool, and how they pause one. They are known by name, so none is imported."""

import sys
import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import UnionType
from typing import Any

from stepseal.core.arrays import lineage

_CONTEXTS = frozenset(
    {
        "pydantic_ai.RunContext",
        "agents.RunContextWrapper",
        "langgraph.ToolRuntime",
        "langgraph.Runtime",
        "langgraph.BaseStore",
        "langchain_core.InjectedToolArg",
        "langchain_core.RunnableConfig",
        "langchain_core.BaseCallbackManager",
        "langchain_core.BaseRunManager",
        "mcp.Context",
        "starlette.HTTPConnection",
    }
)
_INTERRUPT = "langgraph.GraphInterrupt"
_PAUSES = frozenset({_INTERRUPT, "pydantic_ai.ApprovalRequired", "pydantic_ai.CallDeferred"})


def is_context(value: object) -> bool:
    kind: type = type(value)
    if isinstance(value, dict) and "configurable" in value and "callbacks" in value:  # A RunnableConfig.
        return True
    return not _CONTEXTS.isdisjoint(lineage(kind))


def declares_context(annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    if origin in (typing.Annotated, typing.Union, UnionType):
        return any(map(declares_context, typing.get_args(annotation)))
    kind = origin or annotation
    return not _CONTEXTS.isdisjoint(lineage(kind if isinstance(kind, type) else type(kind)))


def is_pause(error: BaseException) -> bool:
    """The tool is waiting for a person or for another program, and has not failed."""
    kind: type = type(error)
    return not _PAUSES.isdisjoint(lineage(kind))


def questions(error: BaseException) -> list[Any] | None:
    """What was given to LangGraph's `interrupt`."""
    kind: type = type(error)
    return [each.value for each in error.args[0]] if _INTERRUPT in lineage(kind) and error.args else None


def resume_values() -> list[Any]:
    """The answers that `interrupt` has given so far to the LangGraph task that is running.

    LangGraph has no public way to ask. Should this stop working, a re-run just won't compare the answers.
    """
    with suppress(Exception):
        writes = sys.modules["langgraph.config"].get_config()["configurable"]["__pregel_send"].__self__
        return [answers[-1] for channel, answers in list(writes) if channel == "__resume__"]
    return []


def interrupt_again(asked: Sequence[Any]) -> Iterator[Any]:
    """Only LangGraph's own function can give an interrupt this run's id, and keep count of the answers."""
    for question in asked:
        yield sys.modules["langgraph.types"].interrupt(question)
