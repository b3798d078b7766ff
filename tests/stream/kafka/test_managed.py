"""A broker run as a managed cluster is: with an authorizer, OAuth, and a policy that caps and forbids settings."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jwt
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)
from cryptography.hazmat.primitives.asymmetric import rsa

from stepseal import InvalidInput, LogUnavailable
from stepseal.stream.kafka.cluster import Cluster
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.members import old_workers
from tests.brokers import HOST, SCRIPT, free_port, local_cluster, require_local_broker
from tests.faults.network import ProxiedBroker
from tests.sites import Site, step
from tests.stream.kafka.test_security import write_certificate
from tests.stream.kafka.test_topics import configure
from tests.stream.kafka.test_worker import is_healthy, total
from tests.waiting import until

pytestmark = [pytest.mark.kafka, pytest.mark.outside, pytest.mark.timeout(600)]

DOCS = Path(__file__).resolve().parents[3] / "docs" / "kafka.md"
LIMIT = 7 * 2**20
KEY = rsa.generate_private_key(65537, 2048)


def signed_token(client):
    claims = {"sub": client, "aud": "kafka", "scope": "kafka", "iat": int(time.time()), "exp": int(time.time()) + 600}
    return jwt.encode(claims, KEY, "RS256", {"kid": "k"})


class Issuer(BaseHTTPRequestHandler):
    """Grants a signed token to any client whose secret is "secret"."""

    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"]))
        client, _, secret = base64.b64decode(self.headers["Authorization"].split()[1]).decode().partition(":")
        body = json.dumps({"access_token": signed_token(client), "expires_in": 600}).encode()
        self.send_response(200 if secret == "secret" and b"grant_type=client_credentials" in form else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    """Its direct and proxied addresses need no credentials, and may do anything."""
    require_local_broker()
    folder, ports = tmp_path_factory.mktemp("managed"), {"SASL_SSL": free_port(), "SASL_PLAINTEXT": free_port()}
    jars = subprocess.check_output([sys.executable, SCRIPT, "--classpath"], text=True).strip()
    subprocess.run(
        ["javac", "-proc:none", "-cp", jars, "-d", folder, Path(__file__).with_name("ManagedPolicy.java")], check=True
    )
    keys, server, authorities = folder / "jwks.json", write_certificate(folder / "server.pem"), folder / "authorities"
    public = jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
    keys.write_text(json.dumps({"keys": [{name: public[name] for name in ("kty", "n", "e")} | {"kid": "k"}]}))
    authorities.mkdir()
    shutil.copy(server, authorities)
    subprocess.run(["openssl", "rehash", authorities], check=True)
    oauth, java = "listener.name.sasl_ssl.oauthbearer.", "org.apache.kafka.common.security.oauthbearer."
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "create.topic.policy.class.name": "ManagedPolicy",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": server,
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "sasl.oauthbearer.jwks.endpoint.url": keys.as_uri(),
        "sasl.oauthbearer.expected.audience": "kafka",
        f"{oauth}sasl.server.callback.handler.class": f"{java}OAuthBearerValidatorCallbackHandler",
        f"{oauth}sasl.jaas.config": f"{java}OAuthBearerLoginModule required;",
        "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config": f"{java}OAuthBearerLoginModule required;",
    }
    options = f"{ProxiedBroker.java_options} -Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys.as_uri()}"
    env = {"CLASSPATH": str(folder), "JAVA_TOOL_OPTIONS": options}
    with (
        ThreadingHTTPServer((HOST, 0), Issuer) as issuer,
        ProxiedBroker(folder, listeners=ports, properties=properties, env=env) as broker,
    ):
        threading.Thread(target=issuer.serve_forever, daemon=True).start()
        broker.secure_address, broker.unsigned_address = (f"{HOST}:{port}" for port in ports.values())
        broker.admin = AdminClient({"bootstrap.servers": broker.address})
        broker.login = lambda client: {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(authorities),
            "sasl.mechanism": "OAUTHBEARER",
            "sasl.oauthbearer.method": "oidc",
            "sasl.oauthbearer.token.endpoint.url": f"http://{HOST}:{issuer.server_port}/token",
            "sasl.oauthbearer.client.id": client,
            "sasl.oauthbearer.client.secret": "secret",
        }
        yield broker
        issuer.shutdown()


def site_at(address, name, folder):
    return Site(
        f"kafka://{address}/{name}", folder, **{each: folder / each for each in ("keys", "projection", "state")}
    )


def allow(broker, user, kind, name, *operations, pattern=ResourcePatternType.LITERAL):
    bindings = [
        AclBinding(kind, name, pattern, f"User:{user}", "*", operation, AclPermissionType.ALLOW)
        for operation in operations
    ]
    for future in broker.admin.create_acls(bindings).values():
        future.result(60)


def allow_as_documented(broker, name):
    """Each column of the table in the docs is a user."""
    lines = DOCS.read_text().partition("## ACLs")[2].partition("\n## ")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|"))
    for resource, *cells in rows:
        kind = ResourceType[resource.partition(" `")[0].upper().replace(" ", "_").removesuffix("S")]
        target = resource.split("`")[1].replace("NAME", name)
        pattern = ResourcePatternType.PREFIXED if target.endswith("*") else ResourcePatternType.LITERAL
        for title, cell in zip(header[1:], cells, strict=True):
            operations = [
                AclOperation[re.sub(r"(?<=.)([A-Z])", r"_\1", each).upper()] for each in re.findall(r"\w+", cell)
            ]
            if operations:
                allow(
                    broker, re.findall(r"\w+", title)[0].lower(), kind, target.rstrip("*"), *operations, pattern=pattern
                )


def test_every_process_works_with_oauth_a_folder_of_authorities_and_the_documented_acls(
    managed, tmp_path, cli, monkeypatch
):
    allow_as_documented(managed, "agents")
    port = free_port()

    def run(user, *arguments):
        monkeypatch.setenv("STEPSEAL_KAFKA", json.dumps(managed.login(user)))
        result = cli(*arguments, at=site)
        monkeypatch.delenv("STEPSEAL_KAFKA")
        assert result.code == 0, result.err
        return result

    with site_at(managed.secure_address, "agents", tmp_path) as site:
        run("init", "init", "--partitions", 1, "--max-step-size", "7MiB")
        with site.open(kafka=managed.login("agent")) as agent:
            agent.log_step(**step(content="x" * (LIMIT - 1000)))
            with pytest.raises(InvalidInput, match=f"is {LIMIT:,}"):
                agent.log_step(**step(content="x" * LIMIT))

        status = run("projector", "status", "--json").json()
        assert (status["unknown"], status["worker_running"], len(status["problems"])) == ([], False, 1)
        site.start(
            "project", "--no-index", "--metrics-port", port, STEPSEAL_KAFKA=json.dumps(managed.login("projector"))
        )
        until(lambda: is_healthy(port))
        until(lambda: total(port, "stepseal_log_up"))
        assert total(port, "stepseal_oldest_waiting_seconds") > 0

        worker = site.start("worker", STEPSEAL_KAFKA=json.dumps(managed.login("worker")))
        server = site.open(kafka=managed.login("server"), timeout_s=120)
        assert server.log_step(**step()).wait() == "sealed"
        assert len(server.replay_session("s").steps) == 2
        assert [server.status()[key] for key in ("worker_running", "problems", "unknown")] == [True, [], []]
        assert old_workers(server._service.backend.cluster) == []
        monkeypatch.setenv("STEPSEAL_ARCHIVE", str(tmp_path / "archive"))
        assert run("archiver", "archive", "--once", "--trim", "--json").json()["trimmed"] == 4
        worker.terminate()
        assert worker.wait(60) == 0
        assert "ERROR" not in worker.output.read_text()

        run("projector", "backup", tmp_path / "backup")
        managed.admin.delete_topics(["agents.entries"])["agents.entries"].result(60)
        until(lambda: "agents.entries" not in managed.admin.list_topics(timeout=30).topics)
        run("init", "restore", tmp_path / "backup")
        assert "Nothing was lost" in run("init", "init", "--resume").out


def test_a_check_that_is_refused_is_unknown_and_the_rest_of_status_stands(managed, tmp_path, cli, monkeypatch):
    allow(managed, "narrow", ResourceType.TOPIC, "narrow.entries", AclOperation.READ)
    allow(managed, "narrow", ResourceType.TOPIC, "narrow.steps", AclOperation.DESCRIBE)
    allow(managed, "narrow", ResourceType.GROUP, "narrow.readers", AclOperation.DESCRIBE)
    with site_at(managed.address, "narrow", tmp_path) as site, site.open() as ledger:
        assert cli("init", "--partitions", 1, "--max-step-size", LIMIT, at=site).code == 0
        ledger.log_step(**step())

    monkeypatch.setenv("STEPSEAL_KAFKA", json.dumps(managed.login("narrow")))
    with site_at(managed.secure_address, "narrow", tmp_path) as site:
        status, (shown, refused) = (
            cli("status", "--json", at=site).json(),
            (cli(c, at=site) for c in ("status", "worker")),
        )
    assert (status["problems"], status["worker_running"], status["partitions"][0]["waiting_steps"]) == ([], None, 1)
    assert [each.partition(":")[0] for each in status["unknown"]] == [
        "the settings of narrow.steps",
        "the settings of narrow.entries",
        "whether a worker is running",
        "the age of the oldest waiting step",
    ]
    assert "workers unknown" in shown.out
    assert (refused.code, "needs DescribeConfigs" in refused.err) == (2, True)


@pytest.mark.parametrize("source", ["unsigned", "callback"])
def test_steps_are_read_with_tokens_from_the_other_sources(managed, tmp_path, cli, source):
    with site_at(managed.address, source, tmp_path) as site, site.open() as ledger:
        assert cli("init", "--partitions", 1, "--max-step-size", LIMIT, at=site).code == 0
        ledger.log_step(**step())
    allow_as_documented(managed, source)
    login, address = managed.login("worker"), managed.secure_address
    login = {name: value for name, value in login.items() if not name.startswith("sasl.oauthbearer.")}
    if source == "callback":
        login["oauth_cb"] = lambda _: (signed_token("worker"), time.time() + 600)
    else:
        address = managed.unsigned_address
        login["security.protocol"], login["sasl.oauthbearer.config"] = "SASL_PLAINTEXT", "principal=worker scope=a,b"
        login["enable.sasl.oauthbearer.unsecure.jwt"] = True
    with closing(KafkaLog(Cluster(address, source, login, 60))) as log:
        assert [batch.end for batch in log.input.batches(0, 0, 1)] == [1]


@pytest.mark.parametrize(
    ("name", "options", "why"),
    [("large", [], "--max-step-size"), ("brief", ["--max-step-size", "7MiB"], "retention.ms must be finite")],
)
def test_a_policy_violation_is_a_configuration_error_and_makes_no_topic(managed, tmp_path, cli, name, options, why):
    with site_at(managed.address, name, tmp_path) as site:
        result = cli("init", *options, at=site)
    assert result.code == 2
    assert why in result.err
    assert not any(topic.startswith(name) for topic in managed.admin.list_topics(timeout=30).topics)


def test_a_setting_that_the_cluster_leaves_out_is_unknown(managed, tmp_path, cli, monkeypatch):
    """Apache Kafka always lists them all, so the proxy renames two in its answers."""

    def rename(answer):
        return answer.replace(b"unclean.leader", b"unknown.leader").replace(b"max.message.b", b"any.message.b")

    monkeypatch.setattr(managed.proxy, "rewrite", rename)
    with site_at(managed.proxied_address, "terse", tmp_path) as site:
        assert cli("init", "--partitions", 1, "--max-step-size", "7MiB", at=site).code == 0
        unknown = cli("status", "--json", at=site).json()["unknown"]
    assert "unclean.leader.election.enable, max.message.bytes of terse.entries: the cluster does not say" in unknown


@pytest.mark.parametrize("spooled", [False, True])
def test_no_client_queues_a_batch_with_a_step_over_the_limit_and_the_worker_rejects_one(
    managed, tmp_path, cli, spooled
):
    def noise(size):
        return base64.b64encode(os.urandom(size))[:size].decode()

    with site_at(managed.address, f"limit-{spooled}", tmp_path) as site:
        assert cli("init", "--partitions", 1, "--max-step-size", "7MiB", at=site).code == 0
        assert "fixed when it was created" in cli("init", "--max-step-size", "6MiB", at=site).err
        ledger = site.open(timeout_s=120, **{"spool": tmp_path / "spool"} if spooled else {})
        with pytest.raises(InvalidInput, match=f"the limit of .* is {LIMIT:,}"):
            ledger.log_steps([step(content="not queued"), step(content="x" * LIMIT)])

        # This fits the steps topic only as zstd packs it. As an entry it would not fit the entries topic.
        other = Producer({"bootstrap.servers": managed.address, "compression.type": "zstd", "message.max.bytes": 2**24})
        other.produce(f"limit-{spooled}.steps", json.dumps(step(content=noise(9_000_000))), "s")
        assert other.flush(60) == 0
        site.seal_in_threads()
        assert ledger.log_step(**step(content=noise(LIMIT - 1000))).wait() == "sealed"
        assert len(ledger.replay_session("s").steps) == 1
        assert "over the limit of 7 MiB" in ledger.query("SELECT reason FROM rejected")[0]["reason"]


def test_a_spool_that_could_not_learn_the_limit_sets_the_step_aside_and_then_remembers(managed, tmp_path, cli):
    with site_at(managed.proxied_address, "outage", tmp_path) as site, ExitStack() as outage:
        assert cli("init", "--partitions", 1, "--max-step-size", "1MiB", at=site).code == 0
        outage.enter_context(managed.proxy.cut())
        ledger = site.open(spool=tmp_path / "spool", timeout_s=3)
        ledger.log_steps([step(content="a"), step(content="x" * 2**20), step(content="b")])
        with pytest.raises(LogUnavailable):
            ledger.flush(0.1)
        outage.close()
        with pytest.raises(InvalidInput, match="1 spooled steps were refused"):
            ledger.flush(120)
        assert len(list((tmp_path / "spool").glob("*/*.refused"))) == 1
        site.seal_in_threads()
        assert [each.content for each in site.open().replay_session("s").steps] == ["a", "b"]
        site.stop_sealing()

        with managed.proxy.cut(), pytest.raises(InvalidInput):
            site.open(spool=tmp_path / "spool", timeout_s=0.5).log_step(**step(content="x" * 2**20))


def test_replicated_topics_that_acknowledge_with_one_replica_are_refused(tmp_path, cli):
    with local_cluster(tmp_path) as brokers, Site.on_kafka(brokers[0].address, tmp_path / "site", 1) as site:
        configure(site.log, site.log.cluster.steps_topic, "min.insync.replicas", "1")
        until(lambda: "--add-config min.insync.replicas=2" in cli("init", at=site).err)
