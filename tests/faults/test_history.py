"""The checker must be able to fail."""

import sqlite3
from collections import Counter
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepseal.core.checkpoint import Checkpoint
from tests.faults.history import History, Violation, check, numbered


def judge(ledger, acknowledged, **history):
    backend = ledger._service.backend
    return check(backend.log, History(Counter({("p", "s"): acknowledged}), **history), backend.projection_folder())


def write(ledger, numbers):
    ledger.log_steps(numbered("p", "s", number) for number in numbers)


def rewrite(ledger, sql):
    with closing(sqlite3.connect(ledger._service.backend.folder / "ledger.db")) as db:
        db.executescript(f"DROP TRIGGER entries_refuse_update; {sql}")


def test_a_sound_history_passes_even_with_an_unacknowledged_step_at_the_end(embedded):
    write(embedded, [0, 1, 2])
    assert judge(embedded, 2, notes={embedded.checkpoint()}) == 3


@pytest.mark.parametrize(
    ("numbers", "acknowledged", "verdict"),
    [([0, 1], 3, "lost"), ([], 1, "lost"), ([0, 2], 1, "lost"), ([0, 1, 1], 2, "doubled"), ([1, 0], 2, "reordered")],
)
def test_a_ledger_that_verifies_but_broke_a_promise_fails(embedded, numbers, acknowledged, verdict):
    write(embedded, numbers)
    assert embedded.verify().ok
    with pytest.raises(Violation, match=f"^{verdict}"):
        judge(embedded, acknowledged)


def test_junk_that_left_no_rejection_fails(embedded):
    with pytest.raises(Violation, match="miscounted"):
        judge(embedded, 0, junk=1)


@pytest.mark.parametrize(
    ("column", "old", "new", "verdict"),
    [("header", '"step_number":2', '"step_number":3', "misnumbered"), ("body", 'agent",', 'other",', "not verify")],
)
def test_an_altered_entry_fails(embedded, column, old, new, verdict):
    write(embedded, [0, 1])
    rewrite(embedded, f"UPDATE entries SET {column} = replace({column}, '{old}', '{new}') WHERE entry_index = 2")
    with pytest.raises(Violation, match=verdict):
        judge(embedded, 2)


@pytest.mark.parametrize(("size", "verdict"), [(3, "forked"), (2, "history was rewritten"), (9, "cut or rolled back")])
def test_a_checkpoint_of_another_history_fails(embedded, size, verdict):
    write(embedded, [0, 1])
    backend, honest = embedded._service.backend, embedded.checkpoint()
    signer = backend.keys.require(backend.log.keyring().key("checkpoint"))
    other = signer.sign(Checkpoint(Checkpoint.parse(honest).origin, size, bytes(32)).text)
    with pytest.raises(Violation, match=verdict):
        judge(embedded, 2, notes={honest, other})


def test_a_projection_unlike_a_rebuild_fails(embedded):
    write(embedded, [0, 1])
    (file,) = embedded._service.backend.snapshots()[0].files
    rows = pq.read_table(file)
    at = rows.schema.get_field_index("agent_id")
    pq.write_table(rows.set_column(at, "agent_id", pa.array(["other"] * len(rows))), file)
    with pytest.raises(Violation, match="unlike a rebuild"):
        judge(embedded, 2)
