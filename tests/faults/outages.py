"""The rigs of `make chaos`, which have brokers, a network, disks and clocks of their own to break."""

import json
import os
import shutil
import time
from collections import defaultdict
from contextlib import ExitStack, closing, suppress

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec

from stepseal.stream.kafka.deadlines import within
from tests.faults.rigs import EmbeddedRig, KafkaRig, tally

RESUME_S = 15
STEP_S = 3600


class Machine:
    """Mixed into a rig whose processes run on `clock`, and keep their files on `disk`."""

    def await_refusals(self, writers, fill):
        before = [(process.tally, tally(process.tally)[1]) for process in writers]
        self.until(lambda: fill() or all(tally(file)[1] > count for file, count in before), "the writes to be refused")

    def step(self, clock):
        """Away and back again, so both directions."""
        for ahead_s in (self.random.choice([-STEP_S, STEP_S]), 0):
            clock.set(ahead_s)
            yield ahead_s


class OwnMachineRig(Machine, EmbeddedRig):
    def __init__(self, site, random, disk, clock):
        self.disk, self.clock = disk, clock
        site.env |= clock.env
        super().__init__(site, random)

    def fault_full_disk(self):
        with self.disk.full() as fill:
            self.await_refusals(self.writers, fill)

    def fault_step_clock(self):
        for ahead_s in self.step(self.clock):
            self.await_progress()
            self.await_progress()
            (newest,) = self.log.stored([self.log.ends()[0] - 1])
            assert abs(json.loads(newest.header)["received_ms"] / 1000 - time.time() - ahead_s) < STEP_S / 2


class OwnBrokerRig(Machine, KafkaRig):
    """Workers reach the brokers through proxies. Everything else goes direct."""

    def __init__(self, site, random, brokers, disk, clock, broker_clock):
        self.brokers, self.disk, self.clock, self.broker_clock = brokers, disk, clock, broker_clock
        self.resumed_s, self.late = defaultdict(list), []
        site.env |= clock.env
        super().__init__(site, random, spool=disk.folder / "spool")

    def start_worker(self):
        proxies = ",".join(broker.proxied_address for broker in self.brokers)
        return super().start_worker(STEPSEAL_LEDGER=f"kafka://{proxies}/{self.cluster.name}")

    def inject(self, fault):
        self.fault = fault
        super().inject(fault)

    def await_resuming(self):
        """Time how long after the cluster works again every partition is sealing."""
        self.until(self._cluster_works, "the cluster to recover")
        began, seen = time.monotonic(), [set() for _ in range(self.log.keyring().partitions)]
        self.log.reconnect()

        def all_moved_twice():  # Once could be a commit from before, arriving late.
            time.sleep(0.2)
            for partition, offsets in enumerate(seen):
                if len(offsets) < 3:
                    offsets.add(self.log.sealed_offset(partition))
            return all(len(offsets) == 3 for offsets in seen)

        self.until(all_moved_twice, "sealing to resume")
        self.resumed_s[self.fault].append(took_s := time.monotonic() - began)
        print(f" [sealing resumed after {took_s:.1f} s]", end="", flush=True)
        if took_s > RESUME_S:  # The run goes on, and fails at its end.
            self.late.append(f"{self.fault}: {took_s:.1f} s, at a load average of {os.getloadavg()[0]:.1f}")

    def _cluster_works(self):
        """For a new client that is not ours: every partition has a live leader, and every coordinator answers."""
        live = [broker for broker in self.brokers if broker.is_running]
        config = {"bootstrap.servers": ",".join(broker.address for broker in live), "log_level": 0}
        with suppress(KafkaException), closing(Consumer(config | {"group.id": self.cluster.group})) as consumer:
            topics = consumer.list_topics(timeout=2).topics.values()
            alive = {broker.node_id for broker in live}
            if any(
                each.leader not in alive or set(each.isrs) - alive for t in topics for each in t.partitions.values()
            ):
                return False
            consumer.committed([TopicPartition(self.cluster.steps_topic, 0)], 2)
            for name in ("probe-0", "probe-1"):  # Their hashes differ by one, so each has its own coordinator.
                within(2, Producer(config | {"transactional.id": name}).init_transactions, 2)
            return True

    def _break_network(self, how):
        chosen = self.random.sample(self.brokers, self.random.randint(1, len(self.brokers)))
        with ExitStack() as stack:
            for broker in chosen:
                stack.enter_context(how(broker.proxy))
            time.sleep(self.random.uniform(2, 14))  # Either side of a session's timeout, and of a request's.
        self.await_resuming()

    def fault_stall_network(self):
        self._break_network(lambda proxy: proxy.stalled())

    def fault_stall_answers(self):
        self._break_network(lambda proxy: proxy.stalled("answers"))

    def fault_cut_network(self):
        self._break_network(lambda proxy: proxy.cut())

    def fault_partition_network(self):
        self._break_network(lambda proxy: proxy.lost())

    def fault_restart_broker(self):
        broker = self.random.choice(self.brokers)
        self.random.choice([broker.kill, broker.stop])()
        broker.start()
        self.await_resuming()

    def fault_freeze_broker(self):
        with self.random.choice(self.brokers).frozen():
            time.sleep(self.random.uniform(2, 14))
        self.await_resuming()

    def fault_step_worker_clock(self):
        for _ in self.step(self.clock):
            time.sleep(2)
            self.await_resuming()

    def fault_step_broker_clock(self):
        for ahead_s in self.step(self.broker_clock):
            time.sleep(2)
            self.await_resuming()
            (end,) = self.log.offsets(self.cluster.steps_topic, [0], OffsetSpec.latest())
            assert (
                abs(next(self.log.input.batches(0, end - 1, end)).last_ms / 1000 - time.time() - ahead_s) < STEP_S / 2
            )

    def fault_full_disk(self):
        """Under the worker's state and the spool. The worker ends, so that one with room can take over."""
        self.running.remove(self.worker)
        with self.disk.full() as fill:
            self.await_refusals([each for each in self.writers if "STEPSEAL_SPOOL" in each.env], fill)
            self.worker.kill()  # If it is still going, on files that it has already and writes over.
            self.worker.wait()
            shutil.rmtree(self.state)
            self.worker = self.running.pop(self.running.index(self.start_worker()))
            self.until(lambda: fill() or self.worker.poll() is not None, "the worker to end")
        assert self.worker.returncode == 2
        assert "free some space" in self.worker.output.read_text(), self.worker.output.read_text()
        self.worker = self.start_worker()


class ClusterRig(OwnBrokerRig):
    @classmethod
    def faults(cls):
        lost = ["lose_leader", "lose_group_coordinator", "lose_transaction_coordinator"]
        return [
            *lost,
            "restart_broker",
            "freeze_broker",
            "partition_network",
            "stall_answers",
            "kill_worker",
            "freeze_worker",
        ]

    def inject(self, fault):
        topics = self.cluster.steps_topic, self.cluster.entries_topic, "__consumer_offsets", "__transaction_state"
        self.until(lambda: all(len(each.isr) == 3 for each in self._partitions(*topics)), "every replica to be in sync")
        super().inject(fault)

    def fault_lose_leader(self):
        self._lose(self.random.choice(self._partitions(self.cluster.steps_topic, self.cluster.entries_topic)))

    def fault_lose_group_coordinator(self):
        self._lose_coordinator("__consumer_offsets", self.cluster.group)

    def fault_lose_transaction_coordinator(self):
        self._lose_coordinator("__transaction_state", f"{self.cluster.group}.0")

    def _lose_coordinator(self, topic, name):
        """Kafka gives a name to the leader of the partition that its Java hash picks."""
        java_hash, partitions = 0, self._partitions(topic)
        for character in name:
            java_hash = (31 * java_hash + ord(character)) % 2**32
        self._lose(partitions[min(java_hash, 2**32 - java_hash) % len(partitions)])

    def _lose(self, partition):
        leader = self.brokers[partition.leader.id - 1]
        leader.kill()
        self.await_resuming()  # On the two that are left.
        self.await_progress()
        leader.start()

    def _partitions(self, *topics):
        return [each for topic in topics for each in sorted(self.log.describe(topic).partitions, key=lambda p: p.id)]
