"""Batched ingestion over HTTP, beside the library's own."""

import json
import re
import subprocess
import sys
import time

import httpx

from stepseal import Ledger

BATCH_STEPS = 1000


def measure(steps, folder):
    """Each way writes a new embedded ledger. They take turns by batch, so that noise falls on all alike."""
    with Ledger.open(folder / "served") as served:
        token = served.create_api_key("fleet", "writer")
    command = [sys.executable, "-m", "stepseal", "serve", "--port", "0", "--ledger", folder / "served"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0]
            seconds = _time(steps, folder, url, token)
        finally:
            server.terminate()
    beside = {"beside": "log_steps", "beside_s": seconds["library"]}
    work = f"{len(steps):,} steps in batches of {BATCH_STEPS:,}"
    return [{"work": f"POST /v1/steps, {work}", "ours_s": seconds["http"], **beside, "target": "<= 2"}]


def _time(steps, folder, url, token):
    headers = {"Authorization": f"Bearer {token}"}
    with Ledger.open(folder / "library") as library, httpx.Client(base_url=url, headers=headers, timeout=120) as http:

        def post(batch):  # One client, which encodes, sends and decodes in turn.
            receipts = http.post("/v1/steps", content=json.dumps(batch)).raise_for_status().json()
            assert [each["outcome"] for each in receipts] == ["sealed"] * len(batch)

        ways = {"library": library.log_steps, "http": post}
        seconds = dict.fromkeys(ways, 0.0)
        post([])  # Waits for the server to start.
        for start in range(0, len(steps), BATCH_STEPS):
            for name, write in ways.items():
                began = time.perf_counter()
                write(steps[start : start + BATCH_STEPS])
                seconds[name] += time.perf_counter() - began
    return seconds
