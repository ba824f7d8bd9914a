"""JAX starts threads, so its tests run in a process that no other test shares."""

import subprocess
import sys

from tests.conftest import ROOT


def test_plans_run_in_jax():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qp",
        "no:cacheprovider",
        "tests/reshard/jax_checks.py",
    ]
    outcome = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
