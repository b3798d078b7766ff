"""Client calls that outlast their timeouts, or fail in odd ways."""

import asyncio
import gc
import threading
import weakref
from contextlib import closing

import pytest
from confluent_kafka import TopicCollection

from stepseal import LogUnavailable
from stepseal.stream.kafka import transport
from stepseal.stream.kafka.cluster import Cluster
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.watchdog import Watchdog
from stepseal.stream.kafka.worker import Worker
from tests.brokers import closed_address
from tests.sites import Site, step
from tests.waiting import until


async def watch_until(worker, condition):
    watching = asyncio.create_task(worker._watch_threads())
    while not condition():
        assert not watching.done()
        await asyncio.sleep(0.05)


def test_an_admin_request_that_ignores_its_timeout_is_given_up():
    with closed_address() as address:
        log = KafkaLog(Cluster(address, "x", {}, 0.1))
        with pytest.raises(LogUnavailable):
            log.ask(lambda admin, _: admin.describe_topics(TopicCollection(["x"]), request_timeout=3000))
        log.close()


@pytest.mark.kafka
@pytest.mark.parametrize("call", ["runs", "entry_value"], ids=["recovering", "committing"])
def test_a_stuck_thread_is_replaced_and_adds_nothing_when_it_wakes(broker, tmp_path, monkeypatch, call):
    blocked, released, real = threading.Event(), threading.Event(), getattr(transport, call)

    def block_once(*arguments):
        result = real(*arguments)
        if not blocked.is_set():
            blocked.set()
            released.wait()
        return result

    with Site.on_kafka(broker, tmp_path, 1) as site:
        ledger = site.open()
        worker = Worker(site.log.cluster, ledger._service.backend.keys, site.settings["state"])
        site.callback(worker._stop_threads, {0})
        site.callback(released.set)
        monkeypatch.setattr(transport, call, block_once)
        monkeypatch.setattr("stepseal.stream.kafka.worker._STUCK_S", 0)
        worker._watchdog = Watchdog(1)
        receipt = ledger.log_step(**step(content="a"))
        worker._start_thread(0)
        stuck = worker.threads[0]
        assert blocked.wait(120)

        asyncio.run(watch_until(worker, lambda: worker.threads[0] is not stuck))
        assert receipt.wait() == "sealed"
        released.set()
        until(lambda: not stuck.is_alive())
        assert ledger.log_step(**step(content="b")).wait() == "sealed"
        assert [each.content for each in ledger.replay_session("s").steps] == ["a", "b"]
        assert ledger.verify().ok
        assert worker.threads[0].recoveries >= 1
        assert worker._error is None


@pytest.mark.kafka
def test_being_fenced_while_fencing_is_an_error_to_recover_from(kafka_site, monkeypatch):
    real = transport.transactional_producer
    monkeypatch.setattr(transport, "transactional_producer", lambda *given: [real(*given), real(*given)][0])
    with closing(transport.KafkaTransport(kafka_site.log, 0)) as loser, pytest.raises(LogUnavailable, match="fenced"):
        loser.fence()


def test_a_look_keeps_no_threads_batch_in_memory():
    holding, looked, batches = threading.Event(), threading.Event(), weakref.WeakSet()

    def seal():
        batch = threading.Event()
        batches.add(batch)
        holding.set()
        looked.wait()

    thread = threading.Thread(target=seal)
    gc.disable()  # A worker collects cycles too seldom to rely on it.
    try:
        thread.start()
        holding.wait()
        Watchdog(1).look([thread])
        looked.set()
        thread.join()
        assert not batches
    finally:
        gc.enable()
