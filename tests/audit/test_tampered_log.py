"""The tamper matrix for the log, on each back end. The forger always deletes the projection too."""

from contextlib import ExitStack

import pytest

from stepseal import IntegrityError, Ledger
from stepseal.core.entry import Entry
from stepseal.core.note import Signer
from tests.audit.forgery import compact_json, find, header, put_back, read_out, rehash


@pytest.fixture
def partitions(honest):
    return read_out(honest.site)


@pytest.fixture
def items(honest, partitions):
    return partitions[honest.partition]


@pytest.fixture
def forge(honest, partitions, tmp_path):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(put_back(honest.site, partitions, tmp_path / "forged")).open()


def problems(ledger, honest, **options):
    result = ledger.verify(key=honest.key, **options)
    assert not result.ok and not result.intact and result.complete_up_to is None
    assert {problem.partition for problem in result.problems} == {honest.partition}
    return "\n".join(map(str, result.problems))


def edit(items, old, new):
    at = find(items, "loan", 3)
    assert old in items[at].body
    items[at] = Entry(items[at].header, items[at].body.replace(old, new))
    return header(items[at])


def test_an_unaltered_copy_raises_no_alarm(honest, forge):
    ledger = forge()
    result = ledger.verify(key=honest.key, checkpoint=honest.earlier + honest.kept)
    assert (result.problems, result.notes, result.steps, result.sessions) == ([], [], 17, 4)
    assert result.complete_up_to == ledger.replay_session("loan").steps[-1].received_at


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"says", b"lies"),
        (b":640", b":740"),
        (b'"agent"', b'"other"'),
        (b"2025-", b"2024-"),
        (b"observation", b"error"),
    ],
    ids=["content", "metadata", "agent", "time", "type"],
)
def test_an_edited_field_is_named_and_never_returned(honest, items, forge, old, new):
    sealed = edit(items, old, new)
    ledger = forge()
    where = (
        f"entry {sealed['index']}, session 'loan', step 3: its content was altered (expected {sealed['body_sha256']}"
    )
    assert where in problems(ledger, honest)

    trace = ledger.replay_session("loan")
    assert (trace.chain_valid, trace.break_index, trace.expected_hash) == (False, 2, sealed["body_sha256"])
    assert trace.actual_hash not in (None, trace.expected_hash)
    assert [each.verified for each in trace.steps] == [True, True, False, False, False]
    assert (trace.steps[2].content, trace.steps[2].metadata) == (None, {})
    assert ledger.query("SELECT step_number, content FROM steps WHERE NOT intact") == [
        {"step_number": 3, "content": None}
    ]
    for refused in (
        lambda: ledger.replay(trace.steps[2].audit_id),
        lambda: ledger.evidence("loan"),
        lambda: list(ledger.entries()),
    ):
        with pytest.raises(IntegrityError, match="step 3"):
            refused()
    assert ledger.replay_session("x").chain_valid


def test_an_edited_header_is_named(honest, items, forge):
    at = find(items, "loan", 3)
    items[at] = Entry(compact_json(header(items[at]) | {"received_ms": 1}), items[at].body)
    ledger = forge()
    assert "session 'loan', step 3: its hash is not the one that the chain records" in problems(ledger, honest)
    assert ledger.replay_session("loan").break_index == 2


def test_reordered_steps_are_named(honest, items, forge):
    second, third = find(items, "loan", 2), find(items, "loan", 3)
    items[second], items[third] = items[third], items[second]
    ledger = forge()
    assert "session 'loan', step 2: it is missing or out of order" in problems(ledger, honest)
    assert ledger.replay_session("loan").break_index == 1


def test_an_inserted_step_is_named(honest, items, forge):
    at = find(items, "loan", 3)
    items.insert(at, items[at])
    found = problems(forge(), honest)
    assert "it was inserted or moved" in found and "session 'loan', step 4" in found


def test_a_deleted_middle_step_is_named(honest, items, forge):
    index = header(items.pop(find(items, "loan", 3)))["index"]
    ledger = forge()
    found = problems(ledger, honest)
    assert f"entry {index}: entry {index + 1} stands in its place" in found
    assert "session 'loan', step 3: it is missing" in found
    assert ledger.replay_session("loan").break_index == 2


def test_a_cut_tail_is_named(honest, items, forge):
    index = header(items.pop(find(items, "loan", 5)))["index"]
    del items[next(at for at in range(len(items) - 1, 0, -1) if isinstance(items[at], Entry)) + 1 : -1]
    ledger = forge()
    assert f"{index + 1} entries were signed, and only {index} are there" in problems(ledger, honest)
    assert not ledger.replay_session("loan").chain_valid


@pytest.mark.parametrize("rehashed", [False, True])
def test_a_deleted_session_is_named(honest, items, forge, rehashed):
    items[:] = [item for item in items if header(item).get("session_id") != "loan"]
    if rehashed:
        rehash(items)
    ledger = forge()
    assert "some were deleted" in problems(ledger, honest)
    with pytest.raises(IntegrityError):
        ledger.replay_session("loan")


@pytest.mark.parametrize("own_key", [False, True])
def test_hashes_recomputed_without_the_key_are_named(honest, items, forge, own_key):
    edit(items, b"says", b"lies")
    rehash(items, Signer(honest.signer.verifier.name, bytes(32)) if own_key else None)
    ledger = forge()
    assert ("not signed by the checkpoint key" if own_key else "not the ones that were signed") in problems(
        ledger, honest
    )
    assert not any(each.verified for each in ledger.replay_session("loan").steps)
    with pytest.raises(IntegrityError):
        ledger.query("FROM steps")


def passes_with_a_warning(ledger, honest):
    result = ledger.verify(key=honest.key)
    return result.ok and result.complete_up_to is None and "A rollback, or a tail cut together" in result.notes[0]


def test_a_rewrite_with_the_key_shows_only_against_a_kept_checkpoint(honest, items, forge):
    edit(items, b"says", b"lies")
    rehash(items, honest.signer)
    ledger = forge()
    assert passes_with_a_warning(ledger, honest)
    assert "history was rewritten" in problems(ledger, honest, checkpoint=honest.earlier)
    with pytest.raises(IntegrityError, match="rewritten"):
        ledger.checkpoint(since=honest.earlier)


def test_a_rollback_or_a_tail_cut_with_its_checkpoints_shows_only_against_a_kept_one(honest, partitions, forge):
    partitions[:] = honest.older_copy
    ledger = forge()
    assert passes_with_a_warning(ledger, honest)
    assert "it was cut or rolled back" in problems(ledger, honest, checkpoint=honest.kept)
    with pytest.raises(IntegrityError, match="rolled back"):
        ledger.checkpoint(since=honest.kept)


def test_a_dropped_partition_is_named(honest, items, forge):
    items.clear()
    assert ("it was dropped" if honest.site.is_kafka else "genesis entry is missing") in problems(forge(), honest)


def test_a_ledger_replaced_whole_shows_only_against_the_key(honest, tmp_path):
    with Ledger.open(tmp_path) as other:
        assert "The key came from the ledger itself" in other.verify().notes[0]
        assert "it is another ledger" in str(other.verify(key=honest.key).problems[0])
        assert "not for this ledger" in str(other.verify(checkpoint=honest.kept).problems[0])
