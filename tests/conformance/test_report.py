"""The report goes on from its journal."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_only_what_failed_or_is_missing_runs_again(tmp_path):
    def noted(route, name, verdict):
        outcome = {"verdict": verdict, "samples": 77}
        return (
            json.dumps({"job": [route, "float32", name, 1, None], "system": "Earlier", "outcome": outcome})
            + "\n"
        )

    journal = tmp_path / "journal"
    journal.write_text(noted("compiled", "abs", "gpu") + noted("compiled", "neg", "gpu"))
    journal.write_text(journal.read_text() + noted('"vk"', "abs", "wrong"))
    command = [sys.executable, Path(__file__).with_name("report.py"), "abs", "neg", "--samples", "1"]
    page = subprocess.run([*command, "--journal", journal], capture_output=True, text=True, check=True).stdout
    assert (
        '| compiled | float32 | 2 | 154 | 2 (100%) | 0 | 0 | 0 |\n| "vk" | float32 | 2 | 2 | 2 (100%)' in page
    )
    assert "Earlier; PyTorch" in page and len(journal.read_text().splitlines()) == 5
