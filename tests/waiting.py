"""Waiting on a condition, so that a test is quick on an idle machine and still passes on a busy one."""

import time


def until(condition, what="the condition", timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.05)
    return result
