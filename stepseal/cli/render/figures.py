"""The result of `analyze`, as tables and bars."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from stepseal.cli.shell import console, say
from stepseal.core.text import as_line

_BAR_CHARS = 16
_SHARES = ("rate", "share", "error_rate")
_TABLES = {
    "outcomes": "Outcomes",
    "decisions": "Decisions",
    "considerations": "Considerations cited most",
    "terms": "Sessions citing each term",
    "step_types": "Steps",
    "tokens": "Tokens",
    "latency": "Latency",
    "tools": "Tools",
}


def print_analysis(figures: Mapping[str, Any]) -> None:
    if not figures["sessions"]:
        say("No sessions.", "dim")
        return
    say(f"Sessions     {figures['sessions']:,}, with {figures['steps']:,} steps", "bold")
    rounds, steps, seconds = (_number(figures[f"average_{name}"]) for name in ("rounds", "steps", "duration_s"))
    say(f"On average   {rounds} rounds, {steps} steps, {seconds} s")
    confidence = figures["confidence"]
    said = [
        f"{name} {_number(confidence[name])}" for name in ("mean", "min", "p10", "p50", "p90") if confidence["count"]
    ]
    said += [f"{as_line(each['word'], 40)} × {each['count']:,}" for each in confidence["words"]]
    if said:
        say(f"Confidence   {', '.join(said)}")
    say(f"Tool errors  {figures['tool_errors']:,}")
    for name, title in _TABLES.items():
        if figures[name]:
            say(f"\n{title}", "bold")
            console().print(_table(figures[name]))


def _table(rows: Sequence[Mapping[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    label, *names = rows[0]
    table.add_column(label.replace("_", " "), overflow="fold")
    for name in names:
        words = name in _SHARES or all(isinstance(row[name], str | None) for row in rows)
        title = name.replace("average_", "avg ").replace("duration_s", "seconds").replace("_", " ")
        table.add_column(title, justify="left" if words else "right", overflow="fold")
    for row in rows:
        first = Text("(none)", "dim") if row[label] is None else Text(as_line(row[label], 60))
        table.add_row(first, *(_bar(row[name]) if name in _SHARES else Text(_number(row[name])) for name in names))
    return table


def _bar(share: float) -> Text:
    whole, eighths = divmod(round(min(share, 1) * _BAR_CHARS * 8), 8)
    return Text.assemble(f"{share:6.1%} ", ("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip(), "cyan"))


def _number(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,.2f}".rstrip("0").removesuffix(".")
    return "" if value is None else as_line(value, 60)
