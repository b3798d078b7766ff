"""A coding agent's hook that keeps its transcript in a ledger: python transcript_hook.py LEDGER

The agent writes the event to standard input. docs/coding-agents.md has the settings.
"""

import json
import sys

import stepseal

event = json.load(sys.stdin.buffer)
paths = [path for name in ("transcript_path", "agent_transcript_path") if (path := event.get(name))]
with stepseal.Ledger.open(sys.argv[1]) as ledger:
    reports = [ledger.import_file(path) for path in paths]
problems = [problem.describe(report.file) for report in reports for problem in report.problems]
# The code is 1, as for a crash. `stepseal import` would give 2, which tells the agent that it may not stop.
sys.exit("\n".join(problems[:10]) or None)
