"""What each framework's agent is asked. Run as: python -m tests.frameworks.agents.scenarios FRAMEWORK URL."""

import json
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from stepseal import Ledger

QUESTIONS = json.loads(Path(__file__).with_name("questions.json").read_text("utf-8"))


def main(framework, url):
    """Each scenario runs twice: with spans alone, and with the recording transport too."""
    module = import_module(f"tests.frameworks.agents.{framework}")
    with Ledger.open() as ledger:
        provider = module.record(ledger)
        for name, questions in QUESTIONS.items():
            for session_id in (name, f"{name}+transport"):
                both = session_id != name
                with ledger.session(session_id, "desk") if both else nullcontext():
                    try:
                        module.converse(f"{url}/{session_id}", session_id, questions, both)
                    except Exception as error:
                        if "refused by policy" not in str(error):
                            raise
        provider.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
