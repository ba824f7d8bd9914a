import shutil
import sys

import pytest
import tomli_w

from tests.conftest import EXAMPLES, ROOT


@pytest.fixture
def write_suite(tmp_path, monkeypatch):
    """Writes suite.toml beside a.json, with these keys changed."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    shutil.copy(EXAMPLES / "problem.json", tmp_path / "a.json")

    def write(**keys):
        defaults = {"command": "place", "inputs": ["a.json"], "methods": ["greedy"]}
        path = tmp_path / "suite.toml"
        path.write_text(tomli_w.dumps(defaults | keys))
        return path

    return write
