"""Erasure records: which bodies may be missing, on whose word. docs/format.md specifies them."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any

import msgspec

from stepseal.core.control import Control, Keyring
from stepseal.core.entry import ERASABLE, Entry, Header, body_state
from stepseal.core.errors import IntegrityError
from stepseal.core.identity import ERASED
from stepseal.core.ranges import Ranges
from stepseal.core.values import from_micros

ORDER, COPY = "erasure", "erasure_copy"
FIRST_FORMAT = 2

_Index = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Consent(msgspec.Struct, frozen=True):
    """What reached some erased steps while they had a subject, so that erasing them opens their session to nobody."""

    grants: tuple[_Index, ...]  # By their place among the ledger's grants, since an id may name its subject.
    classification: str


class Effect(msgspec.Struct, omit_defaults=True):
    """What an erased step settled, and must go on settling."""

    decided: str | None = None  # The id of the step that it was the decision on.
    outdates: list[tuple[_Index, _Index, _Index]] = []  # A fact: partition, entry, and place among that step's facts.


class Section(msgspec.Struct, omit_defaults=True):
    """One partition's share of an erasure."""

    ranges: list[tuple[_Index, _Index]]
    labelled: list[tuple[_Index, _Index, _Index]] = []  # Sorted ranges, each with a place in `Order.consents`.
    effects: dict[int, Effect] = {}


class Order(msgspec.Struct, omit_defaults=True):
    """A record's data. The copy in a partition has only that partition's section."""

    by: str
    reason: str
    partitions: dict[int, Section]
    entries: _Index = 0
    consents: list[Consent] = []
    retention: bool = False

    def data(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(msgspec.json.encode(self)))

    def copy_for(self, partition: int) -> "Order":
        return msgspec.structs.replace(self, partitions={partition: self.partitions[partition]}, consents=[])


def read_order(control: Control, keyring: Keyring, partition: int, index: int) -> Order | None:
    """The order in a control record that is entry `index`, if that is an erasure."""
    if control.type not in (ORDER, COPY) or keyring.format(index) < FIRST_FORMAT:
        return None
    try:
        order = msgspec.convert(control.data, Order, str_keys=True)
    except msgspec.ValidationError:
        raise IntegrityError("the erasure record is malformed") from None
    if (control.type == COPY) != (partition > 0) or (partition and order.partitions.keys() != {partition}):
        raise IntegrityError("the erasure record is for another partition")
    own = order.partitions.get(partition)
    if own and not all(start < end <= index for start, end in own.ranges):
        raise IntegrityError("an erasure can name only earlier entries")
    return order


@dataclass(frozen=True, eq=False)
class Erasure:
    """An order as one partition holds it."""

    number: int  # Its admin sequence, which is the same in every partition.
    order: Order
    header: Header
    entry: Entry

    @classmethod
    def read(cls, header: Header, entry: Entry, keyring: Keyring) -> "Erasure | None":
        """Checks the signature. The caller checks that the entry is in the tree."""
        if header.kind != "control" or body_state(header, entry.body) != "present":
            return None
        control = keyring.open_control(entry.body, header.index)
        order = read_order(control, keyring, header.partition, header.index)
        return cls(control.sequence, order, header, entry) if order else None

    @cached_property
    def section(self) -> Section:
        return self.order.partitions.get(self.header.partition) or Section([])

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.section.ranges)

    @property
    def erased_at(self) -> datetime:
        return from_micros(self.header.received_ms * 1000)

    def label(self, index: int) -> str | None:
        """What stands in for an erased step's subject and classification, if it had a subject."""
        at = bisect_right(self.section.labelled, index, key=lambda each: each[0]) - 1
        if at < 0 or index >= self.section.labelled[at][1]:
            return None
        return consent_label(self.number, self.section.labelled[at][2])


def consent_label(number: int, place: int) -> str:
    return f"{ERASED}{number}.{place}"


class Erasures:
    """One partition's, oldest first."""

    def __init__(self, records: Iterable[Erasure] = ()) -> None:
        self.records = list(records)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(pair for each in self.records for pair in each.ranges)

    def since(self, count: int) -> "Erasures":
        return Erasures(self.records[count:])

    def covering(self, header: Header) -> Erasure | None:
        """The first that names the entry. A control record is never covered."""
        if not self.records or header.kind not in ERASABLE or header.index not in self.ranges:
            return None
        starts, owners = self._owners
        return self.records[owners[bisect_right(starts, header.index) - 1]]

    @cached_property
    def _owners(self) -> tuple[list[int], list[int]]:
        """From each of the first list's indexes on, the place of the oldest record that covers it."""
        spans = sorted(
            ((*pair, place) for place, each in enumerate(self.records) for pair in each.ranges), reverse=True
        )
        starts, owners, open_spans = sorted({edge for span in spans for edge in span[:2]}), [], list[tuple[int, int]]()
        for edge in starts:
            while spans and spans[-1][0] == edge:
                _, end, place = spans.pop()
                heapq.heappush(open_spans, (place, end))
            while open_spans and open_spans[0][1] <= edge:
                heapq.heappop(open_spans)
            owners.append(open_spans[0][0] if open_spans else 0)
        return starts, owners


NO_ERASURES = Erasures()


class Gaps:
    """For a reader that goes through a partition in order, and so meets a missing body before its erasure."""

    def __init__(self) -> None:
        self.missing = Ranges()
        self._records: list[Erasure] = []

    def take(self, header: Header, entry: Entry, keyring: Keyring) -> bool:
        """Whether the body is as sealed, or is missing in a way that an erasure may yet explain."""
        if body_state(header, entry.body) == "present":
            if header.kind == "control" and (erasure := Erasure.read(header, entry, keyring)):
                self._records.append(erasure)
            return True
        if entry.body or header.kind not in ERASABLE:
            return False
        self.missing.append(header.index, header.index + 1)
        return True

    @property
    def erasures(self) -> Erasures:
        return Erasures(self._records)

    def unexplained(self) -> Ranges:
        return self.missing.without(self.erasures.ranges)


def blanked(headers: Iterable[Header], entries: Iterable[Entry], erasures: Erasures) -> Iterator[Entry]:
    """The entries without their erased bodies, as a copy that is made now must hold them."""
    for header, entry in zip(headers, entries, strict=True):
        yield Entry(entry.header, b"") if erasures.covering(header) else entry
