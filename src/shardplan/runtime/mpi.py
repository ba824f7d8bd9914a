"""The backend whose ranks are MPI processes."""

from collections.abc import Callable, Sequence

from shardplan.model.hardware.cluster import Cluster
from shardplan.runtime.backend import Backend, T, Task
from shardplan.runtime.mpi_environment import launched_size, require_packages
from shardplan.runtime.usage import Usage


class Mpi(Backend):
    """Starts one process for each rank with mpiexec, or joins the job that started this process.

    In a job started with mpiexec or srun, every rank must make the same calls on this object,
    and each gets all the results.
    """

    def __init__(self, devices: int | Cluster) -> None:
        self.job_rank()
        super().__init__(devices)

    @staticmethod
    def job_rank() -> int:
        """This process's rank in the job that started it, or 0. Asking joins that job."""
        require_packages()
        if launched_size() == 1:
            return 0
        from shardplan.runtime.mpi_job import job_transport

        return job_transport().rank

    def once(self, function: Callable[[], T]) -> T:
        if launched_size() == 1:
            return function()
        from shardplan.runtime.mpi_job import on_first_rank

        return on_first_rank(function)

    def _execute(self, tasks: Sequence[Task[T]]) -> tuple[list[T], Usage]:
        if launched_size() == 1:
            from shardplan.runtime.mpi_launch import launch as start
        else:
            from shardplan.runtime.mpi_job import join as start
        outcomes = start(tasks, self.costs)
        return [result for result, _ in outcomes], Usage.of_job([usage for _, usage in outcomes])
