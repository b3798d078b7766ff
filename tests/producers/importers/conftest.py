import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from stepseal.producers.importers.findings import Findings
from stepseal.producers.importers.formats import Found, Options, file_steps
from stepseal.producers.importers.source import read_records
from stepseal.producers.publishers.outgoing import prepare


@pytest.fixture
def read(tmp_path):
    """Read a path, bytes, text, or a list of records as JSON Lines. Every step must be valid."""

    def read(content, **options):
        path = content
        if not isinstance(content, Path):
            if isinstance(content, list):
                content = "".join(json.dumps(record) + "\n" for record in content)
            path = tmp_path / "input"
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        findings = Findings()
        records = read_records(path, options.get("encoding"))
        found = list(file_steps(records, Options(**options), findings))
        steps = [each.step for each in found if isinstance(each, Found)]
        return SimpleNamespace(
            steps=steps,
            ids=[prepare(step)[:2] for step in steps],
            types=[step["step_type"] for step in steps],
            problems=[each for each in found if not isinstance(each, Found)],
            findings=findings,
        )

    return read
