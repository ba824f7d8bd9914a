import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from shardplan.cli.main import main

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
TINY_LLAMA = EXAMPLES / "tiny_llama.onnx"
STORED = ROOT / "tests" / "stored"


@pytest.fixture
def shared():
    """The folder of benchmark data and independent checkers beside the checkout."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the benchmark data in ../shared")
    return folder


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        outcome = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
        assert outcome.exit_code == status, outcome.output
        if "--json" in arguments:
            return json.loads(outcome.stdout)
        return outcome.output

    return run
