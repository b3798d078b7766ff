"""A ledger reached through `stepseal serve`. The server checks chains; evidence lets you check the server."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING, Any, NoReturn, cast

from stepseal.access.decisions import check_verdict
from stepseal.access.identity import ROLES, choose
from stepseal.access.policy import OPERATIONS, classification_named
from stepseal.client.connection import Client
from stepseal.core.errors import ConfigurationError, InvalidInput
from stepseal.core.recorded import RecordedStep, Trace
from stepseal.core.step import StepType
from stepseal.core.values import to_datetime
from stepseal.ledger import Ledger
from stepseal.settings import Settings

if TYPE_CHECKING:
    from stepseal.backend.parts import Backend
    from stepseal.ledger.actor import Actor
    from stepseal.projections.sql.query import Parameters

Rows = list[dict[str, Any]]

_PAGE_ROWS = 1000
_PAGE_STEPS = 10_000


def open_remote(settings: Settings, echo: bool) -> Ledger:
    return RemoteLedger(cast("Backend", _RemoteBackend(settings)), echo)


def _needs_the_log() -> NoReturn:
    raise ConfigurationError(
        "this needs the ledger's own folder or Kafka address, and doesn't work through a server; "
        "docs/server.md lists what does"
    )


class _RemoteBackend:
    """Has a publisher and nothing else, so whatever `RemoteLedger` doesn't override fails clearly."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.publisher = Client(settings)
        self.close = self.publisher.close

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        _needs_the_log()


class RemoteLedger(Ledger):
    def replay_session(self, session_id: str) -> Trace:
        steps: list[RecordedStep] = []
        offset = 0
        while offset is not None:
            page = self._client.json("GET", "sessions", session_id, limit=_PAGE_STEPS, offset=offset, raw=True)
            steps += map(_step, page["steps"])
            offset = page["next_offset"]
        found = (page[name] for name in ("break_index", "expected_hash", "actual_hash", "problem"))
        return Trace(page["session_id"], steps, *found)

    def replay(self, audit_id: str) -> RecordedStep:
        return _step(self._client.json("GET", "audit", audit_id, raw=True))

    def query(self, sql: str, parameters: Parameters = None) -> Rows:
        result = self._client.json("POST", "sql", body={"sql": sql, "parameters": parameters})
        if result["truncated"]:
            raise InvalidInput(f"the server returns at most {len(result['rows']):,} rows; page with LIMIT and OFFSET")
        return list(result["rows"])

    def sessions(self, **options: Any) -> Rows:
        return self._listing("sessions", **options)

    def search(self, text: str, *, progress: object = None, **options: Any) -> Rows:
        return self._listing("search", q=text, **{"limit": 10} | options)

    def flags(self, *, verify: bool | None = None, **options: Any) -> Rows:
        if verify and options.get("session") is None:  # The server always verifies a session that is named.
            _needs_the_log()
        return self._listing("flags", **options)

    def analyze(self, **filters: Any) -> dict[str, Any]:
        return dict(self._client.json("GET", "analysis", **_filters(filters)))

    def evidence(self, session_id: str, *, withhold: Collection[int] = ()) -> dict[str, Any]:
        return dict(self._client.json("GET", "evidence", session_id, withhold=list(withhold)))

    def report(self, session_id: str) -> dict[str, Any]:
        return dict(self._client.json("GET", "reports", session_id))

    def key(self, *, checkpoints: bool = False) -> str:
        return str(self._client.json("GET", "checkpoints")["checkpoint_key" if checkpoints else "key"])

    def checkpoint(self, *, since: str | None = None) -> str:
        if since is not None:
            _needs_the_log()
        return "\n".join(self._client.json("GET", "checkpoints")["checkpoints"])

    def current_state(self, subject_id: str) -> dict[str, Any]:
        return dict(self._client.json("GET", "state", subject_id))

    def approvals(self, *, status: str = "pending", limit: int | None = None, offset: int = 0) -> Rows:
        return self._listing("approvals", status=status, limit=limit, offset=offset)

    def decision(self, audit_id: str) -> dict[str, Any] | None:
        return cast(dict[str, Any] | None, self._client.json("GET", "approvals", audit_id)["decision"])

    def decide(self, audit_id: str, decision: str, *, reason: str | None = None, value: Any = None) -> dict[str, Any]:
        body = {"decision": check_verdict(decision, reason, value), "reason": reason, "value": value}
        return dict(self._client.json("POST", "approvals", audit_id, body=body)["decision"])

    def create_api_key(self, name: str, roles: str | Iterable[str]) -> str:
        return str(
            self._client.json("POST", "keys", body={"name": name, "roles": choose("roles", roles, ROLES)})["token"]
        )

    def revoke_api_key(self, key: str) -> None:
        self._client.json("DELETE", "keys", key)

    def api_keys(self) -> Rows:
        return self._listing("keys")

    def grant(self, **grant: Any) -> dict[str, Any]:
        grant["operations"] = choose("operations", grant.get("operations", ()), OPERATIONS)
        grant["max_classification"] = classification_named(grant.get("max_classification", "internal"))
        grant |= {name: to_datetime(grant[name]) for name in ("starts_at", "expires_at") if grant.get(name) is not None}
        return _timed(self._client.json("POST", "grants", body=grant))

    def revoke_grant(self, grant_id: str) -> dict[str, Any]:
        return _timed(self._client.json("DELETE", "grants", grant_id))

    def grants(self, *, subject_id: str | None = None, grantee: str | None = None) -> Rows:
        return self._listing("grants", subject_id=subject_id, grantee=grantee)

    def reclassify(self, audit_id: str, classification: str | int, *, reason: str | None = None) -> None:
        body = {"classification": classification_named(classification), "reason": reason}
        self._client.json("PUT", "audit", audit_id, "classification", body=body)

    def access_log(self, *, subject_id: str | None = None, limit: int | None = None, offset: int = 0) -> Rows:
        return self._listing("access-log", subject_id=subject_id, limit=limit, offset=offset)

    def as_actor(self, name: str, *, purpose: str | None = None, roles: str | Iterable[str] | None = None) -> Actor:
        raise ConfigurationError("through a server the token says who you are: Ledger.open(url, token=…, purpose=…)")

    def authenticate(self, token: str, *, purpose: str | None = None) -> Actor:
        return self.as_actor("")

    @property
    def _client(self) -> Client:
        return cast(Client, self._backend.publisher)

    def _listing(self, path: str, *, limit: int | None = None, offset: int = 0, **options: Any) -> Rows:
        rows: Rows = []
        following: int | None = offset
        while following is not None and len(rows) != limit:
            count = _PAGE_ROWS if limit is None else min(limit - len(rows), _PAGE_ROWS)
            page = self._client.json("GET", path, limit=count, offset=following, **_filters(options))
            rows += map(_timed, page["items"])
            following = page["next_offset"]
        return rows


def _filters(options: dict[str, Any]) -> dict[str, Any]:
    """A date or a time without a zone means what it does here, not on the server."""
    for name in ("since", "until"):
        value = options.get(name)
        if isinstance(value, timedelta):
            options[name] = f"{value.total_seconds():f}s"
        elif value is not None:
            with suppress(ValueError):
                value = date.fromisoformat(value.strip()) if isinstance(value, str) else value
            if name == "until" and type(value) is date:
                value = datetime.combine(value, datetime.max.time())
            with suppress(InvalidInput):  # Such as "7d", which the server reads.
                options[name] = to_datetime(value)
    return options


def _timed(row: dict[str, Any]) -> dict[str, Any]:
    return row | {name: to_datetime(value) for name, value in row.items() if name.endswith("_at") and value}


def _step(fields: dict[str, Any]) -> RecordedStep:
    with suppress(ValueError):
        fields["step_type"] = StepType(fields["step_type"])
    return RecordedStep.model_construct(**_timed(fields) | {"body": fields["body"] and fields["body"].encode()})
