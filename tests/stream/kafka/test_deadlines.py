"""Client calls that outlast their timeouts, or fail in odd ways."""

import threading
import time
from contextlib import closing, suppress

import pytest
from confluent_kafka import TopicCollection

from stepseal import LogUnavailable
from stepseal.producers.publishers.kafka import KafkaPublisher
from stepseal.producers.publishers.outgoing import prepare
from stepseal.stream.kafka import transport
from stepseal.stream.kafka.cluster import Cluster
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.upkeep import KafkaUpkeep
from tests.brokers import LocalBroker, closed_address
from tests.sites import Site, step
from tests.waiting import until


def test_an_admin_request_that_ignores_its_timeout_is_given_up():
    with closed_address() as address:
        log = KafkaLog(Cluster(address, "x", {}, 0.1))
        with pytest.raises(LogUnavailable):
            log.ask(lambda admin, _: admin.describe_topics(TopicCollection(["x"]), request_timeout=3000))
        log.close()


@pytest.mark.kafka
def test_a_commit_that_never_returns_is_left_behind_and_adds_nothing_when_it_wakes(broker, tmp_path, monkeypatch):
    released, stuck, real = threading.Event(), [], transport.entry_value

    def block_once(entry):
        if not stuck:
            stuck.append(threading.current_thread())
            released.wait()
        return real(entry)

    with Site.on_kafka(broker, tmp_path, 1) as site:
        ledger = site.open()
        site.callback(released.set)
        monkeypatch.setattr(transport, "entry_value", block_once)
        site.settings["timeout_s"] = 3
        site.seal_in_threads()
        assert ledger.log_step(**step(content="a")).wait() == "sealed"
        assert stuck[0].is_alive()

        released.set()
        until(lambda: not stuck[0].is_alive())
        assert ledger.log_step(**step(content="b")).wait() == "sealed"
        assert [each.content for each in ledger.replay_session("s").steps] == ["a", "b"]
        assert ledger.verify().ok
        assert site.worker_errors == []


@pytest.mark.kafka
def test_being_fenced_while_fencing_is_an_error_to_recover_from(kafka_site, monkeypatch):
    real = transport.transactional_producer
    monkeypatch.setattr(transport, "transactional_producer", lambda *given: [real(*given), real(*given)][0])
    with closing(transport.KafkaTransport(kafka_site.log, 0)) as loser, pytest.raises(LogUnavailable, match="fenced"):
        loser.fence()


@pytest.mark.kafka
@pytest.mark.outside
def test_with_the_broker_frozen_every_call_ends_within_its_timeout(tmp_path):
    timeout_s = 3
    calls = {
        "ends": lambda log, *_: log.ends(),
        "input_ends": lambda log, *_: log.input_ends(),
        "read": lambda log, *_: list(log.read(0, 1)),
        "messages": lambda log, *_: list(log.messages(0, 0, 1)),
        "input": lambda log, *_: list(log.input.batches(0, 0, 1)),
        "sealed_offset": lambda log, *_: log.sealed_offset(0),
        "group_offsets": lambda log, *_: log.group_offsets(),
        "health": lambda log, *_: KafkaUpkeep(log, None).health(0),
        "fence": lambda log, *_: transport.KafkaTransport(log, 0).fence(),
        "wait": lambda _, __, receipt: receipt.wait(),
        "flush": lambda _, publisher, __: [publisher.publish([prepare(step())]), publisher.flush()],
        "wait unsent": lambda _, publisher, __: publisher.publish([prepare(step())])[0].wait(),
        "close": lambda _, publisher, __: [publisher.publish([prepare(step())]), publisher.close()],
    }
    took = {}

    def measure(name, log, publisher, receipt):
        began = time.monotonic()
        with suppress(LogUnavailable):
            calls[name](log, publisher, receipt)
            return
        publisher.abandon()
        log.close()
        took[name] = time.monotonic() - began

    with LocalBroker(tmp_path / "kafka") as broker, Site.on_kafka(broker.address, tmp_path / "site", 1) as site:
        threads = []
        for name in calls:  # Each with clients that are connected already.
            log = KafkaLog(Cluster(broker.address, site.log.cluster.name, {}, timeout_s))
            publisher = KafkaPublisher(log, flush_at_exit=False)
            (receipt,) = publisher.publish([prepare(step())])
            publisher.flush(60)
            log.keyring()
            threads.append(threading.Thread(target=measure, args=(name, log, publisher, receipt), daemon=True))
        with broker.frozen():
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(60)
    assert took.keys() == calls.keys()
    assert {name: seconds for name, seconds in took.items() if seconds > timeout_s + 1.5} == {}
