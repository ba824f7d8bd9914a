"""A job that goes wrong ends with a message, and leaves nothing running."""

import os
import re
import subprocess
import sys
import threading
from functools import partial

import psutil
import pytest

from shardplan import InputError, ShardplanError
from shardplan.runtime import Mpi, Simulator, mpi_environment
from tests.collectives import programs
from tests.collectives.conftest import needs_mpi

pytestmark = pytest.mark.timeout(120)

FAULTS = {
    "raise": "rank 1 raised KeyError: 'oops'",
    "exit": "rank 1 exited early with status 0",
    "return": "rank 1 ended early, while rank 0 waits in all_reduce",
    "shape": r"rank 1 calls all_reduce\(float32\[2, 2\]",
    "dtype": r"rank 1 calls all_reduce\(int32\[4\]",
    "collective": "rank 1 calls all_gather",
}
DEATHS = {
    "vanish": "rank 1 exited early with status 0",
    "kill": "rank 1 was killed by signal 9",
    "kill watcher": "rank 1 was killed",
}


def survivors(folder):
    """The processes that left their ids in `folder`, and do not end."""
    pids = [int(file.name) for file in folder.iterdir()]
    assert pids
    found = [process for process in psutil.process_iter(["status"]) if process.pid in pids]
    running = [process for process in found if process.info["status"] != psutil.STATUS_ZOMBIE]
    return psutil.wait_procs(running, timeout=10)[1]


def in_own_job(num_ranks, *arguments):
    command = [mpi_environment.find_mpiexec(), "-n", str(num_ranks), sys.executable, *arguments]
    environment = mpi_environment.local_environment(num_ranks)
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("how", FAULTS)
def test_simulator_names_the_rank(how):
    with pytest.raises(ShardplanError, match=FAULTS[how]):
        Simulator(2).run(partial(programs.misbehave, how=how))


def test_simulator_finds_a_deadlock():
    with pytest.raises(ShardplanError, match=r"rank 2 waits in send.*deadlock"):
        Simulator(3).run(programs.send_in_a_cycle)


@needs_mpi
def test_mpi_names_only_the_ranks_in_a_cycle():
    waits = ", ".join(rf"rank {rank} waits in barrier\(\) among ranks \d, \d" for rank in (1, 2, 3))
    with pytest.raises(ShardplanError, match=f"^{waits}: a deadlock"):
        Mpi(5).run(programs.meet_in_a_cycle)


@needs_mpi
def test_a_cycle_ends_a_users_job():
    script = """
from shardplan.runtime import Mpi
from tests.collectives.programs import send_in_a_cycle
Mpi(3).run(send_in_a_cycle)
"""
    job = in_own_job(3, "-c", script)
    assert job.returncode and re.search("rank 0 waits.*rank 1 waits.*rank 2 waits", job.stderr)


@needs_mpi
def test_ranks_that_wait_for_a_slow_one_are_no_deadlock(capsys):
    assert Mpi(3).run(programs.relay_slowly) == [2, 0, 1]
    assert not capsys.readouterr().err


@needs_mpi
@pytest.mark.parametrize("how", FAULTS | DEATHS)
def test_mpi_names_the_rank_and_leaves_no_process(how, tmp_path):
    with pytest.raises(ShardplanError, match=(FAULTS | DEATHS)[how]):
        Mpi(2).run(partial(programs.misbehave, how=how, folder=tmp_path))
    assert not survivors(tmp_path)


@needs_mpi
def test_ranks_end_with_the_process_that_started_them(tmp_path):
    script = f"""
import os, pathlib, time
from shardplan.runtime import Mpi
caller = os.getpid()
def program(world):
    pathlib.Path({str(tmp_path)!r}, str(os.getpid())).touch()
    world.barrier()
    if world.rank == 0:
        os.kill(caller, 9)
    time.sleep(100)
Mpi(2).run(program)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path.parent)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -9
    assert not survivors(tmp_path)


@needs_mpi
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mpi.run(lambda world: misbehave(world, 'raise'))", "rank 1 raised KeyError"),
        ("launched_rank() or mpi.all_reduce([[1], [2]])", "rank 1 ended early"),
    ],
)
def test_failure_in_a_users_job(line, message):
    script = f"""
from shardplan.runtime import Mpi
from shardplan.runtime.mpi_environment import launched_rank
from tests.collectives.programs import misbehave
mpi = Mpi(2)
assert mpi.all_reduce([[1], [2]]) == [3, 3] and mpi.once(launched_rank) == 0
{line}
"""
    job = in_own_job(2, "-c", script)
    assert job.returncode and message in job.stderr


@needs_mpi
def test_only_one_rank_of_a_users_job_prints():
    job = in_own_job(2, "-m", "shardplan", "collective", "--backend", "mpi", "-e", "8")
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("Out of bounds values : 0 OK") == 1


@needs_mpi
def test_a_rank_that_cannot_read_its_input_ends_a_users_job():
    command = ["-m", "shardplan", "collective", "--backend", "mpi"]
    job = in_own_job(1, *command, ":", "-n", "1", sys.executable, *command, "--cluster", "no.toml")
    assert job.returncode and "no.toml" in job.stderr and "rank 1 ended early" in job.stderr


@needs_mpi
def test_a_job_that_succeeds_shows_only_what_its_ranks_print(capsys):
    """mpiexec used to kill the rank that ended last, and to print "BAD TERMINATION"."""

    def program(world):
        if world.rank == 1:
            threading.Timer(0.5, os.write, (2, b"late")).start()
        return os.write(1, b"hello ")

    assert Mpi(2).run(program) == [6, 6]
    assert capsys.readouterr().err == "hello hello late"


def test_without_mpi_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(InputError, match=r"needs mpi4py: pip install 'shardplan\[mpich\]'"):
        Mpi(2)
