"""Commands that follow the ledger until they are stopped: tail and watch."""

import os
import sys
from typing import Annotated

import typer

from stepseal import InvalidInput
from stepseal.cli import shell
from stepseal.cli.filters import Filters
from stepseal.core.text import step_line
from stepseal.daemons.process import until_interrupted

_TIME_CHARS = 10


def tail(
    filters: Filters,
    last: Annotated[int, typer.Option("--last", "-n", min=0, max=10**9, help="Earlier steps to show first.")] = 10,
    follow: Annotated[bool, typer.Option(help="Wait for new steps.")] = True,
    ledger: shell.LedgerOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="A JSON object a line; with --no-follow, one array.")] = False,
) -> None:
    """Show steps as they arrive: time (UTC), session, stage, type, detail."""
    with shell.open_service(ledger) as service, until_interrupted() as stop:
        if not follow:
            stop.set()
        steps = service.run("tail", stop=stop, last=last, filters=filters)
        width = max(shell.console().width - _TIME_CHARS, 70)
        if as_json and not follow:
            shell.print_json(list(steps))
            return
        for step in steps:
            if as_json:
                shell.print_json(step)
            else:
                sys.stdout.write(f"{step['created_at']:%H:%M:%S}  {step_line(step, width)}\n")
            sys.stdout.flush()


def watch(
    filters: Filters,
    webhook: Annotated[
        str, typer.Option(metavar="URL", envvar="STEPSEAL_WEBHOOK", help="Signed with STEPSEAL_WEBHOOK_SECRET.")
    ],
    rule: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SQL", help="Alert on each row that appears; may be repeated.")
    ] = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Between checks.")] = 10,
    settle: Annotated[float, typer.Option(metavar="SECONDS", help="Let a step get this old before alerting.")] = 30,
    once: Annotated[bool, typer.Option("--once", help="Check, send, and stop.")] = False,
    ledger: shell.LedgerOption = None,
) -> None:
    """Send new findings, and the rows of SQL rules, to a webhook."""
    rules: dict[str, str] = {}
    for each in rule or ():
        name, _, sql = (part.strip() for part in each.partition("="))
        if not name.replace("-", "_").isidentifier() or not sql or name in rules:
            raise InvalidInput(f"--rule {each!r:.60}: write NAME=SELECT …, with another one-word name for each rule")
        rules[name] = sql
    with shell.open_ledger(ledger) as opened, until_interrupted() as stop:
        opened.watch(
            webhook,
            os.environ.get("STEPSEAL_WEBHOOK_SECRET", ""),
            rules=rules,
            once=once,
            interval_s=interval,
            settle_s=settle,
            stop=stop,
            progress=lambda count: shell.say(f"Alerts sent: {count:,}"),
            **filters,
        )
