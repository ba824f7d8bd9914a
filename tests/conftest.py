import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from shardplan.cli.main import main
from shardplan.heuristics.compiled import ANNEALING, NETWORK_LOOPS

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


@pytest.fixture(scope="session")
def compiled_loops():
    ANNEALING.load()
    NETWORK_LOOPS.load()


@pytest.fixture(autouse=True)
def warm_cache(request):
    """What a planner finds within a time limit must not depend on which tests ran before."""
    if request.path.parent.name in ("placement", "sharding", "model_sharding"):
        request.getfixturevalue("compiled_loops")
