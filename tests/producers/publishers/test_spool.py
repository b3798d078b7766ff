import gc
import resource
import shutil
import signal

import pytest

from stepseal import Ledger, LogUnavailable, Receipt
from stepseal.producers.publishers import spool
from stepseal.producers.publishers.outgoing import prepare
from tests.brokers import closed_address
from tests.producers.publishers.test_kafka import contents, finish, start
from tests.sites import step

pytestmark = pytest.mark.kafka


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def down(kafka_site):
    """The same ledger, at an address where nothing answers."""
    with closed_address() as address:
        yield f"kafka://{address}/{kafka_site.log.cluster.name}"


def spool_in_outage(down, folder, numbers):
    with Ledger.open(down, spool=folder, timeout_s=0.05) as ledger:
        ledger.log_steps(step(content=number) for number in numbers)


def test_steps_outlive_an_outage_and_a_kill_and_arrive_before_later_ones(kafka_site, down, folder):
    killed = start(
        "log('s', 300); os.kill(os.getpid(), signal.SIGKILL)", {"STEPSEAL_LEDGER": down, "STEPSEAL_SPOOL": str(folder)}
    )
    finish(killed)
    assert killed.returncode == -signal.SIGKILL
    spool_in_outage(down, folder, range(300, 400))
    kafka_site.seal_in_threads()

    with kafka_site.open(spool=folder) as ledger:
        assert ledger.log_step(**step(content=400)).wait() == "sealed"
    assert contents(kafka_site, "s") == list(range(401))
    assert list(folder.glob("*/*")) == []


def test_steps_sent_twice_are_sealed_once(kafka_site, down, folder):
    spool_in_outage(down, folder, range(10))
    again = shutil.copytree(folder, folder.with_name("as if killed before the files were deleted"))
    kafka_site.seal_in_threads()
    for each in (folder, again):
        kafka_site.open(spool=each).flush()

    assert sum(kafka_site.log.input_ends()) == 20
    assert contents(kafka_site, "s") == list(range(10))


def test_in_an_outage_flush_raises_memory_keeps_no_step_and_close_only_warns(down, folder, caplog, monkeypatch):
    monkeypatch.setattr(spool, "_FILE_BYTES", 2000)
    with Ledger.open(down, spool=folder, timeout_s=0.2) as ledger:
        for number in range(2000):
            ledger.log_step(**step("outage", number))
        with pytest.raises(LogUnavailable, match="2,000 steps were not accepted .* stay in the spool"):
            ledger.flush()
        assert sum(type(each) is Receipt and each.session_id == "outage" for each in gc.get_objects()) < 20
    assert "The next process to open it delivers them" in caplog.text
    assert sum(len(spool.read_steps(file)) for file in folder.glob("*/*/*.steps")) == 2000


def test_a_line_cut_short_is_dropped_and_a_damaged_one_is_kept_aside(kafka_site, down, folder, caplog):
    spool_in_outage(down, folder, ["first", "second", "third", "fourth"])
    (file,) = folder.glob("*/*/*.steps")
    file.write_bytes(file.read_bytes().replace(b"second", b"sekond")[:-5])
    kafka_site.seal_in_threads()
    kafka_site.open(spool=folder).flush()

    assert contents(kafka_site, "s") == ["first", "third"]
    (kept,) = folder.glob("*/*.damaged")
    assert b"sekond" in kept.read_bytes()
    assert "1 damaged lines" in caplog.text


def test_a_living_writers_files_are_left_alone(folder):
    writer = spool.SpoolWriter(folder)
    writer.append([sent := prepare(step(content="line\none\u2028"))])
    assert list(spool.orphans(folder)) == []
    writer.close()
    assert [spool.read_steps(file) for file in spool.orphans(folder)] == [[sent]]


def test_a_full_disk_refuses_the_step_and_harms_no_other(down, folder):
    process = start(
        f"""
        import resource, stepseal
        log("s", 1)
        resource.setrlimit({resource.RLIMIT_FSIZE}, (4096, resource.RLIM_INFINITY))
        try:
            ledger.log_step(session_id="s", agent_id="a", step_type="observation", content="x" * 10_000)
        except stepseal.LogUnavailable as error:
            print(error)
        log("s", 1)
        """,
        {"STEPSEAL_LEDGER": down, "STEPSEAL_SPOOL": str(folder), "STEPSEAL_TIMEOUT_S": "0.1"},
    )
    assert "can't write to the spool" in finish(process)[0]
    steps = [each for file in folder.glob("*/*/*.steps") for each in spool.read_steps(file)]
    assert len(steps) == 2
    assert None not in steps
