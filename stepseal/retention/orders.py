"""From a selection to erasure records, and from a record in partition 0 to its copies."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from duckdb import DuckDBPyConnection

from stepseal.backend import controls
from stepseal.backend.parts import Backend
from stepseal.core.control import Control
from stepseal.core.erasure import COPY, FIRST_FORMAT, ORDER, Consent, Effect, Order, Section
from stepseal.core.errors import ConfigurationError
from stepseal.core.policy import Policy, level_of
from stepseal.core.ranges import Ranges
from stepseal.projections.sql.statements import statement
from stepseal.projections.store.manifest import Snapshot

_PIECE_BYTES = 320  # The most that a piece adds to a record, as a rule. Evidence carries the record, so it stays small.
_DECISIONS = (
    "SELECT partition, entry_index, parent_id FROM chosen "
    "WHERE kind = 'step' AND step_type = 'human_decision' AND starts_with(attested_by, 'approver:')"
)


def require_format(snapshots: Sequence[Snapshot]) -> None:
    if any(snapshot.tip.keyring.format() < FIRST_FORMAT for snapshot in snapshots):
        raise ConfigurationError("this ledger is in format 1, which can't erase: run `stepseal upgrade` first")


def orders(db: DuckDBPyConnection, policy: Policy, blank: Order, limit_bytes: int) -> Iterator[Order]:
    """As few as fit. `blank` says who and why."""
    effects, changed = _effects(db), dict(policy.reclassified)
    grants: dict[str | None, list[int]] = defaultdict(list)
    for place, grant in enumerate(list(policy.grants.values())):
        grants[grant.subject_id].append(place)
    ids = {"sessions": [each[0] for each in changed], "steps": [each[1] for each in changed]}
    pieces = db.sql(
        statement("erasure_pieces"), params=ids | {"classifications": list(changed.values())}
    ).to_arrow_table()
    for first in range(0, len(pieces), count := limit_bytes // _PIECE_BYTES):
        sections: dict[int, Section] = defaultdict(lambda: Section([], [], {}))
        consents: dict[Consent, int] = {}
        columns = (column.to_pylist() for column in pieces.slice(first, count).columns)
        for partition, start, end, subject_id, label in zip(*columns, strict=True):
            sections[partition].ranges.append((start, end))
            if subject_id is not None:
                consent = Consent(tuple(grants.get(subject_id, ())), level_of(label))
                sections[partition].labelled.append((start, end, consents.setdefault(consent, len(consents))))
        entries = 0
        for partition, section in sections.items():
            ranges = Ranges(section.ranges)
            section.ranges, entries = list(ranges), entries + len(ranges)
            section.effects = {index: effect for index, effect in effects[partition].items() if index in ranges}
        yield Order(blank.by, blank.reason, dict(sections), entries, list(consents), blank.retention)


def _effects(db: DuckDBPyConnection) -> dict[int, dict[int, Effect]]:
    effects: dict[int, dict[int, Effect]] = defaultdict(lambda: defaultdict(Effect))
    for partition, index, decided in db.execute(_DECISIONS).fetchall():
        effects[partition][index].decided = decided
    if db.execute("FROM chosen WHERE subject_id IS NOT NULL LIMIT 1").fetchone():
        for partition, index, *older in db.execute(statement("erasure_facts")).fetchall():
            effects[partition][index].outdates.append(tuple(older))
    return effects


def seal(backend: Backend, order: Order, check: Callable[[], None] | None = None) -> int:
    """Give an order its number in partition 0. `check` sees every hold that comes before it."""
    return controls.append(backend, ORDER, order.data(), check).sequence


def lacking_copies(snapshots: Sequence[Snapshot]) -> Iterator[tuple[Control, Snapshot]]:
    for snapshot in snapshots[1:]:
        copied = {each.number for each in snapshot.erasures.records}
        for each in snapshots[0].erasures.records:
            if snapshot.partition in each.order.partitions and each.number not in copied:
                yield Control(COPY, each.number, each.order.copy_for(snapshot.partition).data()), snapshot
