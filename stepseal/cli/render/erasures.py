"""An erasure, for a person."""

from collections.abc import Sequence
from functools import partial

from stepseal.cli import shell
from stepseal.core.results.retention import Erased, ErasureRow
from stepseal.core.text import as_line

_SHOWN = 20


def counts_of(result: Erased) -> dict[str, int]:
    return {
        "step": result["steps"],
        "conflict": result["conflicts"],
        "rejected record": result["rejected"],
        "access record": result["access_records"],
    }


def print_erased(result: Erased, stderr: bool = False) -> None:
    say, counts = partial(shell.say, stderr=stderr), counts_of(result)
    if result["held"]:
        say(f"Holds keep {result['held']:,} entries that are past their period.", "yellow")
    if not any(counts.values()):
        say("Nothing to erase: nothing matches, or it was erased before.")
        return
    listed = ", ".join(f"{count:,} {name}{'s' * (count != 1)}" for name, count in counts.items() if count)
    say(f"{'Would erase' if result['dry_run'] else 'Erased'} {listed}.", "bold")
    if sessions := result["sessions"][:_SHOWN]:
        more = f" and {rest:,} more" if (rest := result["session_count"] - len(sessions)) else ""
        say(f"Sessions: {', '.join(as_line(each, 80) for each in sessions)}{more}")
    if result["branches"]:
        say(f"Branches that may hold copies, and are discarded: {as_line(', '.join(result['branches']), 1000)}")
    if result["unlabelled"]:
        said = "Steps with no subject that stay in these sessions, and that --subject may not find afterwards"
        say(f"{said}: {result['unlabelled']:,}. Read them, and name those that must go too.", "yellow")
    if result["dry_run"]:
        say("\nWhat would stay", "bold")
        say("  Session, step and subject ids, times and hashes; and copies elsewhere, such as backups and exports.")
        say("  Text that is sent again as new, and the history of an agent that publishes straight to Kafka.")
        if result["unsalted"]:
            say(
                f"  Entries with no salt, whose hash can confirm a guess at the whole: {result['unsalted']:,}", "yellow"
            )
        if result["keyed"]:
            said = "Steps whose id comes from an idempotency key, and can confirm a guess at what that was made from"
            say(f"  {said}: {result['keyed']:,}", "yellow")
        if result["repeat_count"]:
            say(
                f"  Other steps that repeat some of the text: {result['repeat_count']:,}. Name them to erase them too.",
                "yellow",
            )
        for each in result["repeats"][:_SHOWN]:
            say(f"    {each['audit_id']}  {as_line(each['session_id'], 80)}, step {each['step_number']}")
    for row in result["erasures"]:
        _print_state(row)


def print_erasures(rows: Sequence[ErasureRow]) -> None:
    for row in rows:
        who = f"{row['erased_at']:%Y-%m-%d %H:%M:%S} UTC  {as_line(row['erased_by'])}"
        shell.say(f"{who}  {row['entries']:,} entries  {as_line(row['reason'], 2000)}", "bold")
        _print_state(row)
    if not rows:
        shell.say("Nothing has been erased.", "dim")


def _print_state(row: ErasureRow) -> None:
    done = ", ".join(name for name, state in row["stores"].items() if state == "done")
    shell.say(f"Erasure {row['erasure']} is {row['status']}." + (f" Done: {done}." if done else ""))
    for name, why in row["pending"].items():
        shell.say(f"  Pending in the {name}: {as_line(why, 500)}", "yellow")
