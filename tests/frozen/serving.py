"""A real `stepseal serve`, reached only as a user reaches it."""

import re
import time
from contextlib import contextmanager

import httpx


@contextmanager
def served(site, token, *options):
    process = site.start("serve", "--port", 0, *options)
    deadline = time.monotonic() + 120
    while not (found := re.search(r"http://127\.0\.0\.1:\d+", process.output.read_text())):
        assert process.poll() is None and time.monotonic() < deadline, process.output.read_text()
        time.sleep(0.05)
    try:
        with httpx.Client(base_url=found[0], headers={"Authorization": f"Bearer {token}"}, timeout=120) as http:
            yield http
    finally:
        process.terminate()
        process.wait(60)
