"""A few of the faults that `make chaos` injects."""

import random

import pytest

from tests.faults.rigs import EmbeddedRig, KafkaRig
from tests.sites import Site


def test_embedded_writers_and_readers_survive_kills_refused_writes_and_compaction(tmp_path):
    with Site.embedded(tmp_path) as site:
        rig = EmbeddedRig(site, random.Random(1))
        for fault in rig.faults():
            rig.inject(fault)
        assert rig.judge() > 0


@pytest.mark.kafka
@pytest.mark.timeout(600)
def test_kafka_survives_kills_a_zombie_and_offsets_that_ran_ahead(kafka_site):
    rig = KafkaRig(kafka_site, random.Random(1))
    for fault in ("kill_worker", "kill_projector", "kill_archivers", "kill_writers", "freeze_worker", "offsets_ahead"):
        rig.inject(fault)
    assert rig.judge() > 0
