"""Run `stepseal demo` through a throwaway Apache Kafka and a real worker. Needs Java 17 and Maven."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

START_TIMEOUT_S = 600  # The first start also fetches the jars.


def main() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ledger = f"kafka://127.0.0.1:{port}/demo"
        env = {name: value for name, value in os.environ.items() if not name.startswith("STEPSEAL_")}
        env |= {f"STEPSEAL_{name.upper()}": str(folder / name) for name in ("keys", "state", "projection")}

        def start(*arguments: object) -> subprocess.Popen[bytes]:
            process = stack.enter_context(subprocess.Popen([sys.executable, *map(str, arguments)], env=env))
            stack.callback(process.terminate)
            return process

        broker = start(Path(__file__).with_name("local_kafka.py"), "--port", port, "--dir", folder / "kafka")
        deadline = time.monotonic() + START_TIMEOUT_S
        while not _listens(port):
            if broker.poll() is not None or time.monotonic() > deadline:
                sys.exit("Kafka did not start.")
            time.sleep(0.2)
        if failed := start("-m", "stepseal", "init", "--ledger", ledger).wait():
            return failed
        start("-m", "stepseal", "worker", "--ledger", ledger)
        return start("-m", "stepseal", "demo", "--ledger", ledger).wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    sys.exit(main())
