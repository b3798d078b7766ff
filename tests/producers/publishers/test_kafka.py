"""The client's promises: through an outage, a fork, an exit and a signal."""

import logging
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from stepseal import Ledger, LogUnavailable, NotFound
from stepseal.producers.publishers import kafka
from tests.brokers import closed_address
from tests.sites import step

pytestmark = pytest.mark.kafka

PRELUDE = """
import multiprocessing, os, signal, sys, time
from stepseal import Ledger

ledger = Ledger.open()

def log(session, count):
    for number in range(count):
        ledger.log_step(session_id=session, agent_id="a", step_type="observation", content=number)
"""
# With this, nothing leaves the queue until something flushes it.
NO_SENDING = {"STEPSEAL_KAFKA": '{"linger.ms": 600000}'}


def start(program, env):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    return subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        return process.communicate(timeout=90)
    finally:
        process.kill()


def contents(site, session):
    return [each.content for each in site.open().replay_session(session).steps]


@pytest.fixture(params=["direct", "spooled"])
def env(request, kafka_site):
    kafka_site.seal_in_threads()
    spool = {"STEPSEAL_SPOOL": str(kafka_site.folder / "spool")} if request.param == "spooled" else {}
    return kafka_site.env | NO_SENDING | spool


def test_parent_and_children_each_deliver_their_own_steps_at_exit_with_no_flush(kafka_site, env):
    process = start(
        """
        log("parent", 100)
        ledger._service.backend.log.ends()  # A reading client crosses the fork too.
        for count in (0, 50):
            if not (child := os.fork()):
                log("forked", count)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        child = multiprocessing.get_context("fork").Process(target=log, args=("pooled", 20))
        child.start()
        child.join()
        log("afterwards", 5)
        """,
        env,
    )
    _, errors = finish(process)

    assert (process.returncode, errors) == (0, "")
    assert sum(kafka_site.log.input_ends()) == 175  # No child sent its parent's queue again.
    for session, count in {"parent": 100, "forked": 50, "pooled": 20, "afterwards": 5}.items():
        assert contents(kafka_site, session) == list(range(count))


def test_the_sigterm_recipe_delivers_every_step_that_was_logged(kafka_site, env):
    process = start(
        """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        number = 0
        try:
            while True:
                ledger.log_step(session_id="s", agent_id="a", step_type="observation", content=number)
                number += 1
                if number == 200:
                    print(flush=True)
                time.sleep(number > 2000)
        finally:
            print(number)
        """,
        env,
    )
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    logged = int(process.stdout.readline())
    finish(process)

    assert process.returncode == 143
    assert contents(kafka_site, "s") in (list(range(logged)), list(range(logged + 1)))


def test_with_the_broker_down_flush_wait_and_close_all_raise():
    with closed_address() as address:
        ledger = Ledger.open(f"kafka://{address}/x", timeout_s=0.3)
        receipt = ledger.log_step(**step())
        for call in (ledger.flush, ledger.flush, receipt.wait):
            with pytest.raises(LogUnavailable, match="1 steps were not accepted within 0.3 s"):
                call()
        with pytest.raises(LogUnavailable, match="may be lost"):
            ledger.close()
        with pytest.raises(LogUnavailable, match="not delivered"):
            receipt.wait()


@pytest.mark.parametrize(("content", "taken"), [("small", 1000), ("x" * 2**20, 63)], ids=["by count", "by bytes"])
def test_with_the_broker_down_the_queue_is_bounded(monkeypatch, content, taken):
    monkeypatch.setattr(kafka, "MAX_QUEUED_STEPS", 1000)
    with closed_address() as address:
        ledger, receipts = Ledger.open(f"kafka://{address}/x", timeout_s=0.2), []
        with pytest.raises(LogUnavailable, match="queue of undelivered steps is full"):
            for _ in range(taken + 1):
                receipts.append(ledger.log_step(**step(content=content)))
        assert len(receipts) == taken
        with pytest.raises(LogUnavailable):
            ledger.close()


def test_with_the_broker_down_an_exit_ends_and_says_what_was_lost():
    with closed_address() as address:
        process = start("log('s', 3)", {"STEPSEAL_LEDGER": f"kafka://{address}/x", "STEPSEAL_TIMEOUT_S": "0.3"})
        assert "steps were lost at exit" in finish(process)[1]


def test_once_a_step_has_failed_no_later_call_reports_success(broker, caplog):
    caplog.set_level(logging.CRITICAL)
    ledger = Ledger.open(f"kafka://{broker}/never-made", kafka={"topic.metadata.propagation.max.ms": 0})
    ledger.log_step(**step())
    for call in (ledger.flush, ledger.flush, lambda: ledger.log_step(**step()), ledger.close):
        with pytest.raises(NotFound, match="stepseal init"):
            call()


def test_a_receipt_with_no_worker_names_the_worker_and_is_settled_once_one_runs(kafka_site):
    ledger = kafka_site.open()
    receipts = ledger.log_steps(step(content=content, idempotency_key="k") for content in ("a", "a", "b"))
    ledger.flush()
    with pytest.raises(LogUnavailable, match="stepseal worker"):
        receipts[0].wait(0.2)

    kafka_site.seal_in_threads()
    assert ledger.wait(receipts) == ["sealed", "duplicate", "conflict"]
