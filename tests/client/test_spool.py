"""The spool in front of a server's ledger."""

import json
import subprocess
import sys
from contextlib import contextmanager
from zlib import crc32

import pytest

from stepseal import ConsentRequired, LogUnavailable
from stepseal.producers.publishers.spool import read_steps
from tests.server.running import running
from tests.sites import step


@pytest.fixture
def server(embedded):
    with running(embedded) as server:
        yield server


@contextmanager
def outage(server):
    """The server answers as a proxy would with nothing behind it."""

    async def down(scope, receive, send):
        await send({"type": "http.response.start", "status": 503})
        await send({"type": "http.response.body"})

    working, server.app.middleware_stack = server.app.middleware_stack, down
    try:
        yield
    finally:
        server.app.middleware_stack = working


def contents(ledger):
    return [each.content for each in ledger.replay_session("s").steps]


def test_an_agent_rides_out_an_outage_and_reads_what_it_wrote(server, tmp_path):
    with server.open("agent", "writer", "auditor", spool=tmp_path / "spool") as ledger:
        with outage(server):
            receipts = [ledger.log_step(**step("s", number, idempotency_key=str(number))) for number in (0, 1, 1)]
            with pytest.raises(LogUnavailable, match="3 steps were not accepted"):
                ledger.flush(0.2)
        assert contents(ledger) == [0, 1]
        assert ledger.wait(receipts) == ["sealed", "sealed", "duplicate"]
    assert list((tmp_path / "spool").glob("*/*")) == []


def test_what_is_left_is_redacted_and_only_the_same_writer_delivers_it(server, tmp_path, caplog):
    spool, key = tmp_path / "spool", "ghp_" + "Made0up" * 6
    with outage(server), server.open("writer", spool=spool, timeout_s=0.2, redact="secrets") as ledger:
        ledger.log_step(**step("s", key))
    (file,) = spool.glob("*/*/*.steps")
    assert key not in file.read_text() and server.token("writer") not in str(file) + file.read_text()

    server.open("other", "writer", spool=spool).close()
    assert file.exists() and "holds steps for another server, key or purpose" in caplog.text
    with server.open("writer", spool=spool) as ledger:
        ledger.log_step(**step("s", "later"))
    assert contents(server.ledger) == ["[redacted]", "later"]


def test_a_refused_step_is_set_aside_and_holds_up_no_other(server, tmp_path):
    with server.open("writer", spool=tmp_path / "spool") as ledger:
        receipts = ledger.log_steps([step("s", 0), step("s", 1, subject_id="ann"), step("s", 2)])
        with pytest.raises(ConsentRequired, match="1 spooled steps were refused"):
            ledger.flush()
        assert ledger.wait(receipts) == ["sealed", "rejected", "sealed"]
    assert contents(server.ledger) == [0, 2]
    (kept,) = (tmp_path / "spool").glob("*/*.refused")
    assert json.loads(kept.read_text())["subject_id"] == "ann"


def test_a_line_with_a_right_checksum_and_no_step_counts_as_damaged(tmp_path):
    (tmp_path / "file").write_bytes(b"%08x []\n" % crc32(b"[]"))
    assert read_steps(tmp_path / "file") == [None]


def test_it_needs_nothing_that_the_light_client_lacks_and_delivers_at_exit(server, tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["confluent_kafka", "aiokafka", "faust", "duckdb", "pyarrow"]))
from stepseal import Ledger
Ledger.open(sys.argv[1], token=sys.argv[2], spool=sys.argv[3]).log_step(**{step("s", "sent")})
"""
    subprocess.run([sys.executable, "-c", program, server.url, server.token("writer"), tmp_path / "spool"], check=True)
    assert contents(server.ledger) == ["sent"]
