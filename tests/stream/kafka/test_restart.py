import shutil

import pytest

from stepseal.stream.kafka.transport import KafkaTransport
from tests.sites import Site, step


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_restart_reads_the_history_again_only_without_its_state(broker, tmp_path, monkeypatch, keeps_state):
    read_ledger, read = KafkaTransport.read_ledger, []

    def noting(transport, position):
        for run in read_ledger(transport, position):
            read.extend(run.entries)
            yield run

    with Site.on_kafka(broker, tmp_path, partitions=1) as site:
        ledger = site.open()
        site.seal_in_threads()
        ledger.log_steps([step()] * 50)[-1].wait()
        site.stop_sealing()
        if not keeps_state:
            shutil.rmtree(site.settings["state"])
        monkeypatch.setattr(KafkaTransport, "read_ledger", noting)
        site.seal_in_threads()
        ledger.log_step(**step())
        assert len(ledger.replay_session("s").steps) == 51
    assert len(read) == (0 if keeps_state else 51)
