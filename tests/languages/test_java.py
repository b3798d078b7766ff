import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from stepseal.stream.sequencer import partition_of
from tests.brokers import require_local_broker
from tests.sites import Site

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.kafka


@pytest.fixture(scope="module")
def java():
    require_local_broker()
    classpath = subprocess.check_output([sys.executable, ROOT / "infra/local_kafka.py", "--classpath"], text=True)

    # The broker's own jars would double the time to compile.
    needed = ("kafka-clients", "slf4j-api", "jackson-core", "jackson-databind", "jackson-annotations")
    jars = os.pathsep.join(jar for jar in classpath.strip().split(os.pathsep) if Path(jar).name.startswith(needed))

    def run(source, *arguments, stdin=""):
        quick_start = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        command = ["java", *quick_start, "-cp", jars, ROOT / source, *map(str, arguments)]
        return subprocess.check_output(command, input=stdin, encoding="utf-8", env=os.environ | {"LC_ALL": "C.UTF-8"})

    return run


def test_javas_default_partitioner_and_ours_agree_in_any_script(java):
    draw, counts = random.Random(1), [1, 2, 3, 6, 12, 64, 1000]
    alphabets = ["abc-019", "éßøñ", "сессия", "会话セッション", "جلسة", "🙂🧾", "a\0 é会🙂"]
    ids = ["".join(draw.choices(each, k=draw.randint(1, 40))) for each in alphabets for _ in range(200)]
    theirs = java("tests/languages/Partitions.java", *counts, stdin="\n".join(ids)).split()
    assert list(map(int, theirs)) == [partition_of(each, count) for each in ids for count in counts]


def test_the_java_example_extends_the_chain_that_python_began(java, broker, tmp_path):
    with Site.on_kafka(broker, tmp_path / "site", partitions=3) as site:
        site.seal_in_threads()
        ledger = site.open()
        ledger.log_step(session_id="贷款-1", agent_id="intake", step_type="observation", content="applied")
        ledger.flush()
        java("examples/PublishStep.java", broker, site.location.rpartition("/")[2], "贷款-1")
        trace = ledger.replay_session("贷款-1")
        assert [(step.content, step.metadata) for step in trace.steps] == [("applied", {}), ("approve", {"score": 720})]
        assert trace.chain_valid
