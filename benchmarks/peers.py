"""What stepseal is measured beside. The two Kafka peers run as `python -m benchmarks.peers NAME SERVERS TOPIC N`."""

import asyncio
import logging
import os
import sqlite3
import sys
import tempfile
import time
import uuid
from contextlib import closing

from benchmarks.report import seconds


def aevum_rates(steps):
    """Commits and verified events a second: in memory, Ed25519 only, with no timestamp authority or Rekor."""
    from aevum.core import Engine
    from aevum.core.audit.sigchain import Sigchain

    logging.getLogger("aevum").setLevel(logging.ERROR)
    engine = Engine(sigchain=Sigchain())

    def commit():
        for step in steps:
            done = engine.commit(event_type="app.step", payload=step, actor="agent", episode_id=step["session_id"])
            assert done.status == "ok"

    def verify():
        assert engine.verify_sigchain()

    return len(steps) / seconds(commit), len(steps) / seconds(verify)


def synced_inserts(file, bodies):
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE IF NOT EXISTS t (body)")
        return seconds(lambda: [db.execute("INSERT INTO t VALUES (?)", [body]) for body in bodies])


def json_to_parquet_cpu_s(source, target):
    import duckdb

    with duckdb.connect() as db:
        rows = "FROM read_json($source, maximum_depth = 2, sample_size = 50000) ORDER BY session_id"
        sql = f"COPY ({rows}) TO $target (COMPRESSION zstd)"
        return seconds(lambda: db.execute(sql, {"source": str(source), "target": str(target)}), time.process_time)


def empty_faust_agent(servers, topic, count):
    import faust

    async def run(folder):
        app = faust.App(
            f"empty-{uuid.uuid4().hex}",
            broker=f"kafka://{servers}",
            datadir=folder,
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            worker_redirect_stdouts=False,
        )

        @app.agent(app.topic(topic, key_serializer="raw", value_serializer="raw"))
        async def empty(stream):
            async for seen, _ in stream.enumerate(1):
                if seen == 1:
                    began = time.process_time()
                if seen == count:
                    print(count / (time.process_time() - began), flush=True)
                    os._exit(0)

        app.finalize()
        await app.start()
        await asyncio.sleep(600)

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(folder))


def bare_loop(servers, topic, count):
    from confluent_kafka import Consumer, Producer

    common = {"bootstrap.servers": servers}
    reading = {"group.id": uuid.uuid4().hex, "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 10}
    consumer = Consumer(common | reading)
    producer = Producer(common | {"compression.type": "lz4", "linger.ms": 20, "queue.buffering.max.messages": 0})
    consumer.subscribe([topic])
    seen, began = 0, time.process_time()
    while seen < count:
        for message in consumer.consume(2000, 0.1):
            producer.produce(f"{topic}-copy", message.value(), message.key())
            seen += 1
        producer.poll(0)
    assert producer.flush(60) == 0
    print(seen / (time.process_time() - began))
    consumer.close()


if __name__ == "__main__":
    {"faust": empty_faust_agent, "bare": bare_loop}[sys.argv[1]](sys.argv[2], sys.argv[3], int(sys.argv[4]))
