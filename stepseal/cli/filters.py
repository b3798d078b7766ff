"""The filter options that every listing shares."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

_HELP = {
    "agent": ("--agent", "ID", "Steps of this agent. Like the next five, it may be repeated."),
    "session": ("--session", "ID", "Steps of this session."),
    "step_type": ("--type", "TYPE", "Steps of this type."),
    "stage": ("--stage", "STAGE", "Steps in this stage."),
    "outcome": ("--outcome", "OUTCOME", "Steps of sessions that ended so."),
    "subject": ("--subject", "ID", "Steps about this subject, and unlabelled ones of sessions that have no other."),
    "since": ("--since", "TIME", "Steps made since 7d, 24h, 30m, a date or a time."),
    "until": ("--until", "TIME", "Steps made until then; a date includes its whole day."),
}

Filters = dict[str, Any]


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the filter options, in place of its `filters` parameter."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(filters={name: value for name in _HELP if (value := given.pop(name)) not in (None, [])}, **given)

    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "filters"]
    for name, (option, metavar, help) in _HELP.items():
        kind = str if metavar == "TIME" else list[str]
        described = Annotated[kind | None, typer.Option(option, metavar=metavar, help=help, rich_help_panel="Filters")]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=described))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
