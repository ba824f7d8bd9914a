from importlib.util import find_spec

import pytest

needs_mpi = pytest.mark.skipif(not find_spec("mpi4py"), reason="needs the mpich or mpi extra")

BACKENDS = ["sim", pytest.param("mpi", marks=needs_mpi)]
