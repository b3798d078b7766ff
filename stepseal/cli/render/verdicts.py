"""The result of a verification, for a person."""

from typing import TYPE_CHECKING

from stepseal.cli.shell import say
from stepseal.core.text import as_line, as_text

if TYPE_CHECKING:
    from stepseal.audit.evidence import EvidenceCheck
    from stepseal.audit.findings import Problem, Verification


def print_verification(result: "Verification") -> None:
    entries = sum(each.entries for each in result.partitions)
    if result.key_from_ledger:
        say(f"Key         {as_line(result.key or 'unknown')} (from the ledger itself)")
    elif result.key is None or any(problem.source == "key" for problem in result.problems):
        say(f"Key         {as_line(result.key or 'unknown')} (NOT the one given)", "bold red")
    else:
        say(f"Key         {as_line(result.key)} (checked)")
    say(
        f"Checked     {entries:,} entries: {result.steps:,} steps in {result.sessions:,} sessions, "
        f"{result.rejected:,} rejected"
    )
    say(*(("Log         intact", "green") if result.intact else ("Log         BROKEN", "bold red")))
    if result.complete_up_to:
        kept = sum(each.kept_entries for each in result.partitions)
        when = f"{result.complete_up_to:%Y-%m-%d %H:%M:%S} UTC"
        say(f"Complete    up to the kept checkpoint: {kept:,} entries, the last received at {when}", "green")
    elif result.intact:
        signed = sum(each.signed_entries for each in result.partitions)
        say(f"Complete    up to the log's own last checkpoint ({signed:,} entries), on its own word", "yellow")
    projected = sum(each.projected_entries for each in result.partitions)
    if any(problem.source == "projection" for problem in result.problems):
        say("Projection  ALTERED", "bold red")
    elif result.intact:
        say(f"Projection  matches the log ({projected:,} entries)" if projected else "Projection  none made yet")
    _print_findings(result.problems, result.problem_count, result.notes)


def print_evidence_check(check: "EvidenceCheck") -> None:
    if check.key:
        say(f"Key         {check.key} ({'from the evidence itself' if check.key_from_evidence else 'checked'})")
    if check.ok and check.trace:
        say(f"Session     {as_text(repr(check.trace.session_id))}, {len(check.trace.steps):,} steps")
        say("Evidence    intact", "green")
        if check.complete:
            say("Complete    up to its checkpoint, by an attested statement of the session's length", "green")
        else:
            say("Complete    UNPROVEN", "bold yellow")
        for each in check.decisions:
            if each["attributed"]:
                said = f"{each['decision']} of step {each['decided_step_number']} by {each['approver']}"
                say(f"Decision    {as_line(said)}, attested", "green")
    else:
        say("Evidence    BROKEN", "bold red")
    _print_findings(check.problems, len(check.problems), check.notes)


def _print_findings(problems: "list[Problem]", count: int, notes: list[str]) -> None:
    if problems or notes:
        say()
    for problem in problems:
        say(f"FAILED {as_text(str(problem))}", "red")
    if count > len(problems):
        say(f"and {count - len(problems):,} more", "red")
    for note in notes:
        say(f"Note: {note}", "yellow")
