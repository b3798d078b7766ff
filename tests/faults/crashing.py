"""Stopping real code between any two of its lines. As a program: a projector that dies while it merges."""

import os
import signal
import sys
from contextlib import contextmanager


@contextmanager
def before_each_line(modules, action):
    files = {module.__file__ for module in modules}

    def on_line(frame, event, _argument):
        if event == "line":
            action(frame)
        return on_line

    earlier = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in files else None)
    try:
        yield
    finally:
        sys.settrace(earlier)


# The functions of a merge, in order: writing it, retiring its inputs, publishing it, and deleting the inputs.
MERGE_STAGES = ["merge", "write", "retire", "publish", "_publish_catalog", "sweep"]


def _die_while_merging(stage, lines):
    from stepseal import Ledger
    from stepseal.projections.store import compaction, manifest, projection, projector, segments

    def count_down(frame):
        nonlocal lines
        if stage == frame.f_code.co_name or lines < first:
            lines -= 1
            if lines < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    first, opened = lines, Ledger.open()._service.backend.projection
    with before_each_line([compaction, manifest, projection, projector, segments], count_down):
        opened._projectors[0].compact(opened._publish_catalog)


if __name__ == "__main__":
    _die_while_merging(sys.argv[1], int(sys.argv[2]))
