"""Real worker and projector processes, as an operator sees them."""

import json
import re
import select
import socket
from contextlib import suppress

import httpx
import pytest
from confluent_kafka import Producer
from prometheus_client.parser import text_string_to_metric_families

from stepseal.daemons import metrics
from tests.brokers import closed_address, free_port
from tests.sites import step
from tests.waiting import until


def get(port, path):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=30)


def is_healthy(port):
    response = get(port, "/health")
    return response is not None and response.status_code == 200


def total(port, name, **labels):
    families = text_string_to_metric_families(get(port, "/metrics").text)
    samples = [each for family in families for each in family.samples if each.name == name]
    assert samples, name
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def column(status, name):
    return sum(partition[name] or 0 for partition in status["partitions"])


@pytest.mark.kafka
def test_a_faust_worker_seals_another_clients_steps_and_reports_on_them(kafka_site, broker, cli):
    site, worker_port, projector_port = kafka_site, free_port(), free_port()
    producer = Producer({"bootstrap.servers": broker, "partitioner": "murmur2_random", "compression.type": "zstd"})
    for number in range(40):
        producer.produce(site.log.cluster.steps_topic, json.dumps(step(f"s{number % 4}", number)), f"s{number % 4}")
    producer.produce(site.log.cluster.steps_topic, b"junk", b"s0")
    assert producer.flush(60) == 0

    assert "no worker is running" in cli("status", at=site).out
    status = cli("status", "--json", at=site).json()
    assert (status["worker_running"], column(status, "waiting_steps"), column(status, "entries")) == (False, 41, 2)
    assert column(status, "steps_per_s") == pytest.approx(41 / 60, abs=0.02)

    worker = site.start("worker", "--metrics-port", worker_port)
    projector = site.start("project", "--no-index", "--metrics-port", projector_port)
    until(lambda: is_healthy(worker_port) and is_healthy(projector_port))
    until(lambda: total(projector_port, "stepseal_projector_entries_total") == 43)
    until(lambda: total(worker_port, "stepseal_worker_lag_steps") == 0)

    assert [each.content for each in site.open().replay_session("s1").steps] == list(range(1, 40, 4))
    assert total(worker_port, "stepseal_worker_steps_total", outcome="sealed") == 40
    assert total(worker_port, "stepseal_worker_steps_total", outcome="rejected") == 1
    assert total(worker_port, "stepseal_worker_checkpoint_age_seconds") > 0
    assert total(projector_port, "stepseal_rejected_entries") == 1
    assert total(projector_port, "stepseal_projector_lag_entries") == 0
    assert total(projector_port, "stepseal_worker_running") == 1
    assert get(worker_port, "/").status_code == 404
    assert httpx.head(f"http://127.0.0.1:{worker_port}/health", trust_env=False, timeout=30).status_code == 200
    assert site.log.group_offsets() == site.log.input_ends()
    status = cli("status", "--json", at=site).json()
    assert (status["problems"], column(status, "waiting_steps"), column(status, "rejected")) == ([], 0, 1)

    for process in (worker, projector):
        process.terminate()
        assert process.wait(60) == 0
        assert re.search(r"^\d{4}-\d\d-\d\dT[\d:.]+Z INFO ", process.output.read_text(), re.MULTILINE)
    until(lambda: not site.open().status()["worker_running"])


@pytest.mark.kafka
def test_a_worker_without_the_checkpoint_key_ends_and_names_it(kafka_site, tmp_path):
    worker = kafka_site.start("worker", STEPSEAL_KEYS=str(tmp_path))
    assert worker.wait(120) == 2
    assert re.search("checkpoint-.*key is missing", worker.output.read_text())


def test_status_of_an_embedded_ledger_counts_what_is_not_projected_yet(embedded, cli):
    embedded.log_steps(step(content=content, idempotency_key="k") for content in "ab")
    embedded.query("select 1")
    embedded.log_steps(step(content=content, idempotency_key="l") for content in "abc")

    status = cli("status", "--json", at=embedded._service.backend.folder).json()
    assert (status["worker_running"], status["problems"]) == (None, [])
    names = "entries", "rejected", "unprojected_entries", "steps_per_s"
    assert [column(status, name) for name in names] == [6, 3, 3, 0.08]
    assert "needs no worker" in cli("status", at=embedded._service.backend.folder).out


@pytest.mark.parametrize("trickle", [b"", b"x"], ids=["silent", "trickling"])
def test_the_metrics_server_hangs_up_on_a_request_that_never_ends(embedded, monkeypatch, trickle):
    monkeypatch.setattr(metrics, "_REQUEST_S", 0.3)
    port = free_port()
    with (
        metrics.serving(metrics.ProjectorWatch(embedded), "127.0.0.1", port),
        socket.create_connection(("127.0.0.1", port)) as client,
        suppress(ConnectionError),
    ):
        until(lambda: select.select([client], [], [], 0)[0] or client.sendall(trickle), "an end", timeout_s=20)


def test_projecting_a_partition_that_does_not_exist_is_refused(embedded, cli):
    result = cli("project", "--once", "--partition", 1, at=embedded._service.backend.folder)
    assert result.code == 2
    assert "partitions are 0 to 0" in result.err


def test_status_of_an_unreachable_log_exits_3_with_the_cause(cli, monkeypatch):
    monkeypatch.setenv("STEPSEAL_TIMEOUT_S", "1")
    with closed_address() as address:
        result = cli("status", at=f"kafka://{address}/x")
    assert result.code == 3
    assert "refused" in result.err
