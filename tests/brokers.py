"""Real Kafka brokers for tests: one to share, and private ones to kill."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from tests.waiting import until

SCRIPT = Path(__file__).resolve().parents[1] / "infra" / "local_kafka.py"
IMAGE = "apache/kafka:4.1.1"
HOST = "127.0.0.1"
START_TIMEOUT_S = 180  # The first start also fetches the jars.
STOP_TIMEOUT_S = 20

_ports_given = set()


def free_port():
    """Return a loopback port that is free, and that this process has not been given before."""
    # Below the ephemeral range, so no outgoing connection takes it while its broker is down.
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        if port in _ports_given:
            continue
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        _ports_given.add(port)
        return port
    raise RuntimeError("found no free port")


@contextmanager
def closed_address():
    """Yield "host:port" of a broker that is down: the port is held, and refuses connections."""
    with socket.socket() as held:
        held.bind((HOST, 0))
        yield f"{HOST}:{held.getsockname()[1]}"


def delete_topic(log, topic):
    admin = log.admin
    admin.delete_topics([topic])[topic].result(60)
    until(lambda: topic not in admin.list_topics(timeout=30).topics, f"{topic} to go")


class LocalBroker:
    """A broker run by infra/local_kafka.py. It keeps its ports and data across restarts.

    `listeners` maps further protocols to ports, as in {"SASL_PLAINTEXT": free_port()}.
    `properties` adds or overrides broker properties.
    """

    java_options = "-XX:TieredStopAtLevel=1"  # Too short-lived to repay the optimising compiler.

    def __init__(self, dir, *, port=None, listeners=None, properties=None, node_id=1, controller_ports=None, env=None):
        require_local_broker()
        self.env = env or {}
        self.dir = Path(dir)
        self.port = port or free_port()
        self.address = f"{HOST}:{self.port}"
        self.node_id = node_id
        self.log_path = self.dir / "broker.log"
        self.process = None
        self._options = ["--port", self.port, "--dir", self.dir, "--node-id", node_id]
        self._options += ["--controller-ports", *(controller_ports or [free_port()])]
        for protocol, number in (listeners or {}).items():
            self._options += ["--listener", f"{protocol}={number}"]
        for key, value in (properties or {}).items():
            self._options += ["--set", f"{key}={value}"]

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        """Start the broker and wait until it serves clients."""
        self.launch()
        self.wait_until_ready()
        return self

    def launch(self):
        """Start without waiting: no node of a cluster is ready until a majority runs."""
        if self.is_running:
            raise RuntimeError(f"the broker at {self.address} is already running")
        self.dir.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, SCRIPT, *map(str, self._options)]
        env = {"JAVA_TOOL_OPTIONS": self.java_options, **os.environ, **self.env}
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def wait_until_ready(self):
        try:
            _wait_for_node(self.address, self.node_id, lambda: self.is_running)
        except BaseException as error:
            self.kill()
            error.add_note(self.log_path.read_text(errors="replace")[-4000:])
            raise

    def stop(self):
        """Shut down cleanly, or kill a broker that can't, such as the last of a cluster."""
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self.kill()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        """Crash the broker, as kill -9 does."""
        if self.process:
            self.process.kill()
            self.process.wait()


@contextmanager
def local_cluster(dir, *, properties=None, kind=LocalBroker):
    """Yield three ready LocalBrokers, with node ids 1 to 3. Any one of them may be killed."""
    ports = [free_port() for _ in range(3)]
    brokers = [
        kind(Path(dir, f"node-{node}"), node_id=node, controller_ports=ports, properties=properties)
        for node in (1, 2, 3)
    ]
    with ExitStack() as stack:
        for broker in brokers:
            stack.push(broker)
            broker.launch()
        for broker in brokers:
            broker.wait_until_ready()
        _create_internal_topics(brokers[0].address)
        yield brokers


@contextmanager
def shared_broker(tmp_dir):
    """Yield "host:port" from STEPSEAL_TEST_KAFKA, else from Docker, else from the script."""
    if address := os.environ.get("STEPSEAL_TEST_KAFKA"):
        yield address
    elif _docker_runs():
        with _container_broker() as address:
            yield address
    elif missing := _missing_programs():
        _unavailable(f"no Kafka: set STEPSEAL_TEST_KAFKA, run Docker with testcontainers, or install {missing}")
    else:
        broker = LocalBroker(tmp_dir)
        broker.java_options = ""  # The benchmarks run on this one.
        with broker:
            yield broker.address


def require_local_broker():
    """Skip the calling test, or fail it in CI, unless it can run a broker of its own."""
    if missing := _missing_programs():
        _unavailable(f"this test runs its own Kafka: install {missing}")


def _missing_programs():
    return " and ".join(name for name in ("java", "mvn") if not shutil.which(name))


def _unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _docker_runs():
    try:
        import docker
        import testcontainers  # noqa: F401
    except ImportError:
        return False
    try:
        with closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextmanager
def _container_broker():
    # Testcontainers' own KafkaContainer runs Confluent's image and publishes on every interface.
    from testcontainers.core.container import DockerContainer

    port = free_port()
    address = f"{HOST}:{port}"
    properties = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "listeners": "HOST://:9092,INTERNAL://localhost:9094,CONTROLLER://localhost:9093",
        "advertised.listeners": f"HOST://{address},INTERNAL://localhost:9094",
        "listener.security.protocol.map": "HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name": "INTERNAL",
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": "1@localhost:9093",
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 2,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.num.partitions": 2,
        "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
        "group.initial.rebalance.delay.ms": 0,
        "group.min.session.timeout.ms": 1000,
    }
    container = DockerContainer(IMAGE)
    container.ports["9092/tcp"] = (HOST, port)  # with_bind_ports() can't name an interface.
    for key, value in properties.items():
        container.with_env("KAFKA_" + key.upper().replace(".", "_"), str(value))
    with container:
        _wait_for_node(address, node_id=1)
        yield address


def _wait_for_node(address, node_id, is_running=lambda: True):
    # Refused connections are expected here, so keep them out of the test's output.
    admin = AdminClient({"bootstrap.servers": address, "log_level": 0, "reconnect.backoff.max.ms": 200})
    deadline = time.monotonic() + START_TIMEOUT_S
    problem = "it is not among the cluster's brokers"
    while time.monotonic() < deadline:
        if not is_running():
            raise RuntimeError(f"the broker at {address} exited while starting")
        try:
            if node_id in admin.list_topics(timeout=1).brokers:
                return
        except KafkaException as error:
            problem = error
        time.sleep(0.1)
    raise TimeoutError(f"the broker at {address} is not ready after {START_TIMEOUT_S} s: {problem}")


def _create_internal_topics(address):
    # Kafka makes them on first use, which must come while all three replicas can be placed.
    client = {"bootstrap.servers": address, "log_level": 0}
    Producer({**client, "transactional.id": "warm-up"}).init_transactions(60)

    def has_coordinator():
        with closing(Consumer({**client, "group.id": "warm-up"})) as consumer, suppress(KafkaException):
            return consumer.committed([TopicPartition("__transaction_state", 0)], timeout=60)

    until(has_coordinator, "a group coordinator")
