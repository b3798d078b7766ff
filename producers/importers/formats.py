"""Tells what each record of a file is, and gives its steps an identity that a second import repeats."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from hashlib import sha256
from typing import Any, NamedTuple

from stepseal.core.errors import InvalidInput
from stepseal.core.ids import MAX_ID_CHARS
from stepseal.core.redaction import Redact, redact_fields
from stepseal.core.times import DATE_ORDERS, parse_zone, read_time
from stepseal.core.values import dumps
from stepseal.producers.dialects.fields import keep
from stepseal.producers.dialects.messages import is_message
from stepseal.producers.dialects.steps import Draft
from stepseal.producers.importers import events
from stepseal.producers.importers.claude_code import ClaudeCode
from stepseal.producers.importers.codex import Codex
from stepseal.producers.importers.earlier import RELEASED, REVISED, Earlier, no_answer
from stepseal.producers.importers.erased import Ask
from stepseal.producers.importers.exports import exported_step, is_export
from stepseal.producers.importers.findings import Findings
from stepseal.producers.importers.gemini_cli import GeminiCli
from stepseal.producers.importers.inspect_logs import Inspect
from stepseal.producers.importers.langfuse import Langfuse
from stepseal.producers.importers.record import TOO_DEEP, BadLine, Problem, Record
from stepseal.producers.importers.runs import Run, holds_messages, is_atif, read_run
from stepseal.producers.importers.source import MAX_DOCUMENT_CHARS
from stepseal.producers.importers.threads import Reader
from stepseal.producers.otlp.spans import is_trace_json, read_spans, trace_ids_in
from stepseal.producers.otlp.staging import Staging

DEFAULT_AGENT = "imported"
_LISTS = ("simulations", "runs", "results", "conversations", "sessions", "steps", "events", "records", "data")

# Keys already in ledgers depend on this spelling. Changing it would import old files again.
_spell = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str).encode


@dataclass(frozen=True)
class Options:
    agent: str | None = None
    sources: Mapping[str, str] = field(default_factory=dict)
    zone: tzinfo | None = UTC
    date_order: str | None = None
    encoding: str | None = None
    redact: Redact | None = None

    @classmethod
    def read(
        cls,
        agent: str | None,
        sources: Mapping[str, str] | None,
        timezone: str,
        date_order: str | None,
        encoding: str | None,
        redact: Redact | None = None,
    ) -> "Options":
        """Refuses a bad option once, before it could spoil every line."""
        if agent is not None and not 0 < len(agent) <= MAX_ID_CHARS:
            raise InvalidInput(f"an agent's id has 1 to {MAX_ID_CHARS} characters")
        if date_order not in (None, *DATE_ORDERS):
            raise InvalidInput(f"the date order is {' or '.join(DATE_ORDERS)}")
        events.check_map(sources or {})
        return cls(agent, sources or {}, parse_zone(timezone), date_order, encoding, redact)


class Found(NamedTuple):
    line: int | None
    step: Draft
    size: int
    exported_hash: str | None = None


def file_steps(
    records: Iterable[Record | Problem], options: Options, findings: Findings, ask: Ask = no_answer
) -> Iterator[Found | Problem]:
    with closing(_Reading(options, findings, ask)) as reading:
        for record in records:
            for each in [record] if isinstance(record, Problem) else reading.read(*record):
                reading.damaged |= isinstance(each, Problem)
                if isinstance(each, BadLine):
                    reading.damaged_traces.update(trace_ids_in(each.text))
                yield each
        yield from reading.finish()


def _is_transcript(items: list[Any]) -> bool:
    """Messages that name their sessions are a log of many."""
    return any(is_message(item) and not events.has_fields(item, "session_id") for item in items)


class _Reading:
    """What has to be remembered from one record of a file to the next. All that can grow is on disk."""

    def __init__(self, options: Options, findings: Findings, ask: Ask) -> None:
        self.damaged = False
        self.damaged_traces: set[str] = set()
        self._options, self._findings, self._earlier = options, findings, Earlier(ask, findings)
        self._readers = [
            reader(findings, options.redact) for reader in (ClaudeCode, Codex, GeminiCli, Inspect, Langfuse)
        ]
        self._reader: Reader | None = None
        self._held_back = 0
        self._repeats = sqlite3.connect("")  # A temporary file, once it outgrows the cache.
        self._repeats.execute("CREATE TABLE repeats (digest BLOB PRIMARY KEY, n INTEGER) WITHOUT ROWID")
        self._tool_names = events.ToolNames()
        self._mapped: set[str] = set()
        self._transcript: list[Any] = []
        self._transcript_size = 0
        self._staging: Staging | None = None

    def close(self) -> None:
        self._repeats.close()
        if self._staging:
            self._staging.close()

    def read(self, line: int, value: Any) -> Iterator[Found | Problem]:
        todo: list[tuple[Any, dict[str, Any], bool]] = [(value, {}, False)]
        while todo:
            value, outer, first = todo.pop()
            try:
                if reader := self._reader_of(value):
                    yield from self._feed(reader, line, value)
                elif inside := self._items(value):
                    items, around = inside
                    todo += [(item, around, n == 0) for n, item in reversed(list(enumerate(items)))]
                else:
                    yield from self._record(line, value, outer, first)
            except InvalidInput as error:
                yield Problem(line, str(error))
            except RecursionError:
                yield Problem(line, TOO_DEEP)

    def _reader_of(self, value: Any) -> Reader | None:
        """A tool's own file. Its later lines need not say whose they are."""
        if not isinstance(value, dict) or "step_type" in value or self._options.sources:
            return None
        reader = next((each for each in self._readers if each.knows(value)), None)
        self._reader = reader or self._reader
        return reader or (self._reader if self._reader and self._reader.goes_on_with(value) else None)

    def _feed(self, reader: Reader, line: int, record: dict[str, Any]) -> Iterator[Found]:
        self._note(reader.format)
        if self.damaged and reader.grows:  # What follows a bad line depends on it, and would change once it is mended.
            self._held_back += 1
            return
        reader.read(line, record)
        yield from self._ready(reader)

    def _ready(self, reader: Reader) -> Iterator[Found]:
        for line, step in reader.take_steps():
            if not self._placed(step):
                continue
            step["agent_id"] = self._options.agent or step["agent_id"]
            if reader.grows:
                self._earlier.keep_type(step)
            yield self._found(line, step, len(_spell(step)))

    def _placed(self, revised: Draft) -> bool:
        revised["session_id"] = self._earlier.session_for(revised["session_id"], revised)
        if revised["session_id"] is None:
            self._earlier.erased.leave_out()
        return revised["session_id"] is not None

    def finish(self) -> Iterator[Found | Problem]:
        for reader in self._readers:
            if self.damaged and isinstance(reader, Langfuse) and reader.format in self._findings.formats:
                yield Problem(None, "a trace may have a part on a bad line, so traces are imported once it is mended")
                continue
            try:
                reader.finish(is_whole=not self.damaged)
            except (InvalidInput, RecursionError) as error:
                yield Problem(None, str(error) if isinstance(error, InvalidInput) else TOO_DEEP)
            yield from self._ready(reader)
        if self._held_back:
            yield Problem(None, f"the lines after a bad one are imported once it is mended: {self._held_back:,}")
        if self._transcript and self.damaged:
            # The session is named after all its messages, so the mended file would be a second session.
            yield Problem(None, "the messages are one transcript, which is imported once it has no bad line")
        elif self._transcript:
            try:
                yield from self._run(None, self._transcript, {}, False) or []
            except InvalidInput as error:
                yield Problem(None, str(error))
        # A trace read without some of its spans could give other steps, or another session, than the whole.
        if self._staging and self.damaged and (count := self._staging.drop_partial(self.damaged_traces)):
            yield Problem(None, f"traces that may have spans on a bad line are imported once it is mended: {count:,}")
        for step in self._earlier.erased.of_traces(self._staging.drain()) if self._staging else ():
            if self._options.agent and step["agent_id"].startswith("unknown_service"):
                step["agent_id"] = self._options.agent
            self._findings.count_unknown(step["metadata"].get("unknown_parts", ()))
            yield Found(None, step, len(dumps(step)))
        for name in self._options.sources.keys() - self._mapped:
            yield Problem(None, f"--map {name}: no record has a field {self._options.sources[name]!r:.60}")

    def _items(self, value: Any) -> tuple[list[Any], dict[str, Any]] | None:
        """The records inside a list or a wrapper such as {"runs": [...]}, and the wrapper's other fields."""
        if isinstance(value, list):
            return None if not value or _is_transcript(value) else (value, {})
        if not isinstance(value, dict) or is_atif(value) or is_trace_json(value):
            return None
        for name in _LISTS:
            if isinstance(items := value.get(name), list) and items and isinstance(items[0], dict):
                if events.has_fields(value, "session_id", "step_type") or holds_messages(value):
                    break
                around = {key: each for key, each in value.items() if key != name}
                return ([around | {"messages": items}], {}) if _is_transcript(items) else (items, around)
        return None

    def _record(self, line: int, value: Any, outer: dict[str, Any], first: bool) -> Iterable[Found | Problem]:
        if value == []:
            return []
        if isinstance(value, list):
            return self._run(line, value, outer, first) or []
        if not isinstance(value, dict):
            raise InvalidInput("not a JSON object")
        if is_export(value):
            self._note("stepseal export")
            step = exported_step(value)
            if step.get("created_at") is not None:
                step["created_at"] = read_time(step["created_at"], self._options.date_order)
            return [self._found(line, step, len(_spell(step)), str(value["hash"]))]
        if is_trace_json(value):
            return self._spans(line, value)
        if self._options.sources:
            value = events.rename(value, self._options.sources, self._mapped)
        is_step = events.has_fields(value, "session_id", "step_type", "content")
        if not is_step and (run := self._run(line, value, outer, first)) is not None:
            return run
        if outer:
            value = events.inherit(value, outer, first)
        if not events.has_fields(value, "session_id") and is_message(message := events.as_message(value)):
            self._transcript_size += len(_spell(message))
            if self._transcript_size > MAX_DOCUMENT_CHARS:
                raise InvalidInput("messages without a session_id make one transcript, which is limited to 256 MiB")
            self._transcript.append(message)
            return []
        return self._event(line, value)

    def _event(self, line: int, record: dict[str, Any]) -> Iterator[Found]:
        own = events.is_own(record)
        steps, message = events.event_steps(record, self._options.date_order)
        revised = message is not None and message.is_revised
        self._findings.count_unknown(message.unknown_kinds if message else ())
        for step in steps:
            self._note("steps" if own else "event log")
            spelled = self._spelled(step)
            if "step_id" not in step and "idempotency_key" not in step:
                digest = sha256(spelled).digest()[:16]
                step["idempotency_key"] = f"{REVISED if revised else RELEASED}{digest.hex()}:{self._repeat(digest)}"
                if isinstance(session_id := step["session_id"], str) and revised:
                    if not self._placed(step):
                        continue
                elif isinstance(session_id, str):
                    self._earlier.count(session_id, 1)
            if not own and not self._tool_names.fill(step) and self.damaged:
                raise InvalidInput("this result names no tool, and its call may be on a bad line above")
            if step["content"] is None and not events.has_fields(record, "content"):
                self._findings.without_content += 1
            yield self._found(line, step, len(spelled))

    def _run(self, line: int | None, value: Any, outer: dict[str, Any], first: bool) -> Iterator[Found] | None:
        run = read_run({"messages": value} if isinstance(value, list) else value, outer, self._options.date_order)
        return run and self._run_steps(line, run, outer if first else {})

    def _run_steps(self, line: int | None, run: Run, outer: dict[str, Any]) -> Iterator[Found]:
        """Each key covers the run up to its step, so a transcript that has grown adds only its new end."""
        self._note(run.format)
        spellings = list(map(self._spelled, run.steps))
        whole = sha256(b"[%b,[%b]]" % (_spell(run.name).encode(), b",".join(spellings))).digest()[:16]
        repeat = self._repeat(whole)
        session_id = run.name if run.unique else f"{run.name}-{whole.hex()[:16]}" + f"-{repeat}" * (repeat > 1)
        earlier_forms = [session_id] if run.unique else self._erased_starts(run, spellings)
        if outer:
            keep(run.steps[0]["metadata"], {"file": outer})
            spellings[0] = self._spelled(run.steps[0])
        self._findings.count_unknown(run.unknown_kinds)
        if run.unique:
            self._earlier.count(session_id, run.revised_from)
        so_far = sha256()
        for index, (step, spelled) in enumerate(zip(run.steps, spellings, strict=True)):
            scheme = RELEASED if index < run.revised_from else REVISED
            so_far.update(spelled)
            step["idempotency_key"] = f"{scheme}{so_far.hexdigest()[:32]}:{repeat}"
        if run.revised_from < len(run.steps):
            if run.unique:
                session_id = self._earlier.session_for(session_id, run.steps[run.revised_from]) or session_id
                earlier_forms.append(session_id)
            elif self._earlier.has_released_imports:
                self._findings.runs_read_differently += 1
        for step in run.steps:
            step["session_id"] = session_id
        for index in self._earlier.erased.of_run(run.steps, earlier_forms):
            yield self._found(line, run.steps[index], len(spellings[index]))

    def _erased_starts(self, run: Run, spellings: list[bytes]) -> list[str]:
        """A run with no id is named after its steps. These are the sessions with erased steps that it grew from."""
        if not (erased := self._earlier.erased.sessions):
            return []
        names = []
        plain = sha256(b"[%b,[" % _spell(run.name).encode())
        ended = plain.copy()  # As if the run ended here, which makes its last reply a conclusion.
        for index, (step, spelled) in enumerate(zip(run.steps, spellings, strict=True)):
            comma = b"," * bool(index)
            if step["step_type"] == "reasoning":
                (ended := plain.copy()).update(comma + self._spelled(step | {"step_type": "conclusion"}))
            else:
                ended.update(comma + spelled)
            plain.update(comma + spelled)
            for whole in (plain.copy(), ended.copy()):
                whole.update(b"]]")
                names.append(f"{run.name}-{whole.hexdigest()[:16]}")
        return [name for name in names if name in erased]

    def _spelled(self, step: Draft) -> bytes:
        """What an id is a digest of. A secret stays out of it, or the id would confirm a guess."""
        is_redacted = self._options.redact and isinstance(step.get("metadata") or {}, dict)
        return _spell(step | redact_fields(step, self._options.redact) if is_redacted else step).encode()

    def _spans(self, line: int, value: dict[str, Any]) -> list[Problem]:
        spans, rejected = read_spans(value)
        self._staging = self._staging or Staging(None, recall=self._earlier.span_keys, redact=self._options.redact)
        self._staging.add(spans)
        self._note("OTLP")
        self._findings.spans += len(spans)
        self._findings.spans_without_genai += sum(span.kind == "other" for span in spans)
        return [Problem(line, reason) for reason in rejected]

    def _found(self, line: int | None, step: Draft, size: int, exported_hash: str | None = None) -> Found:
        """Options apply after the key is made, so other options can't make a second copy of a step."""
        moment = step.get("created_at")
        if moment is not None and moment.tzinfo is None:
            step["created_at"] = moment.replace(tzinfo=self._options.zone)
            self._findings.zoneless_times += 1
        if step.get("agent_id") is None:
            step["agent_id"] = self._options.agent or DEFAULT_AGENT
            self._findings.unnamed_agents += 1
        return Found(line, step, size, exported_hash)

    def _repeat(self, digest: bytes) -> int:
        """How many times the file has had this content, counting this one."""
        if self._repeats.execute("INSERT OR IGNORE INTO repeats VALUES (?, 1)", (digest,)).rowcount:
            return 1
        self._repeats.execute("UPDATE repeats SET n = n + 1 WHERE digest = ?", (digest,))
        return int(self._repeats.execute("SELECT n FROM repeats WHERE digest = ?", (digest,)).fetchone()[0])

    def _note(self, form: str) -> None:
        if form not in self._findings.formats:
            self._findings.formats.append(form)
