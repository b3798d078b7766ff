"""A session as a person reads it in the terminal."""

import textwrap
from typing import Any

from rich.text import Text

from stepseal import Ledger
from stepseal.cli.shell import print_json, say
from stepseal.core.recorded import RecordedStep, Trace
from stepseal.core.text import as_line, as_text

_STYLES = {
    "tool_call": "cyan",
    "tool_result": "cyan",
    "decision": "bold green",
    "conclusion": "bold green",
    "escalation": "bold yellow",
    "human_decision": "bold magenta",
    "error": "bold red",
    "session_end": "bold",
}
_DETAILS = (
    *("agent_id", "stage", "input", "context", "output", "reasoning", "metrics", "metadata", "facts", "provenance"),
    *("subject_id", "purpose", "classification", "parent_id", "tool_call_id", "attested_by"),
    *("audit_id", "hash", "prev_hash"),
)
_INDENT = " " * 36
_BRIEF_CHARS = 300


def print_replay(ledger: Ledger, trace: Trace, verbose: bool, as_json: bool) -> None:
    if as_json:
        print_json(trace.to_dict())
        return
    print_header(trace)
    for step in trace.steps:
        print_step(step, verbose)


def print_header(trace: Trace) -> None:
    outcome = "none recorded" if trace.outcome is None else as_line(trace.outcome)
    say(f"Session   {as_line(trace.session_id, 256)}", "bold")
    say(f"Agent     {as_line(trace.agent_id or 'unknown', 256)}")
    if trace.steps:
        say(f"Started   {trace.steps[0].created_at:%Y-%m-%d %H:%M:%S} UTC")
    say(f"Duration  {trace.duration.total_seconds():,.3f} s, {len(trace.steps):,} steps")
    say(f"Outcome   {outcome}")
    if trace.chain_valid:
        say("Chain     valid, and under a signed checkpoint", "green")
    else:
        say(f"Chain     BROKEN: {as_text(trace.problem)}", "bold red")
    say()


def print_step(step: RecordedStep, verbose: bool) -> None:
    line = Text(f"{step.step_number:>4}  {step.created_at:%H:%M:%S.%f}"[:-3] + "  ", "dim")
    line = Text.assemble(line, (as_line(step.step_type or "?", 64).ljust(14), _STYLES.get(step.step_type, "")), "  ")
    if step.body is None:
        say(line.append("ALTERED: this step's content is not what was sealed, so it is not shown", "bold red"))
        return
    if not step.verified:
        line.append("UNVERIFIED ", "red")
    if step.name and step.name not in as_line(step.content):
        line.append(f"{as_line(step.name)}: ", "bold")
    say(line.append(_indented(step.content) if verbose else as_line(step.content, _BRIEF_CHARS)))
    if step.error:
        say(f"{_INDENT}error: {as_line(step.error, _BRIEF_CHARS)}", "red")
    if verbose:
        for name in _DETAILS:
            if (value := getattr(step, name)) not in (None, {}):
                say(Text.assemble((f"{_INDENT}{name}: ", "dim"), _indented(value)))
    elif isinstance(step.reasoning, dict):
        said = [f"{key}: {as_line(step.reasoning[key])}" for key in ("decision", "confidence") if key in step.reasoning]
        if said:
            say(_INDENT + ", ".join(said), "dim")


def _indented(value: Any) -> str:
    """Later lines are indented, so that content can't pose as another step."""
    return textwrap.indent(as_text(value), _INDENT).removeprefix(_INDENT)
