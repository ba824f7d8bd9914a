"""What the collectives compute, on both backends."""

import weakref
from functools import partial, reduce

import ml_dtypes
import numpy as np
import pytest

from shardplan import InputError
from shardplan.runtime import Mpi, Simulator
from shardplan.runtime.backends import open_backend
from tests.collectives import programs
from tests.collectives.conftest import BACKENDS, needs_mpi

OPERATORS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.fmin, "max": np.fmax}


def fold(arrays, op):
    """NCCL's result, rank after rank."""
    is_integer, dtype, size = arrays[0].dtype.kind in "iu", arrays[0].dtype, len(arrays)
    if op == "premulsum":
        return fold([array + array for array in arrays], "sum")
    if op == "avg" and not is_integer:
        return fold([array * dtype.type(1 / size) for array in arrays], "sum")
    total = reduce(OPERATORS[op], arrays)
    if op == "avg":
        return np.array([abs(x) // size * (-1 if x < 0 else 1) for x in total.tolist()], dtype)
    return total


@pytest.mark.parametrize("backend", BACKENDS)
def test_bias_matrix(backend):
    """RCCL's 8 dtypes by 4 operators and more, with a bias that differs from rank to rank."""
    sizes = [1, 3, 8]
    by_rank = open_backend(backend, 8).run(partial(programs.bias_matrix, group_sizes=sizes))
    for size in sizes:
        for dtype, op, count, in_place in programs.BIAS_CASES:
            operands = [programs.bias_operands(dtype, op, count, r, size) for r in range(size)]
            unbiased = fold([array for array, _ in operands], op)
            for (_, bias), results in zip(operands, by_rank, strict=False):
                expected = OPERATORS[op](unbiased, bias)
                result = results[size, dtype, op, count, in_place]
                assert result.dtype.name == dtype
                assert result.tolist() == expected.tolist(), (size, dtype, op, count, in_place)
                # A dropped bias would show in every element, and so would a doubled one.
                assert (expected != unbiased).all()
                assert op in ("min", "max") or (OPERATORS[op](expected, bias) != expected).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_bias_at_64_mib(backend):
    by_rank = open_backend(backend, 3).run(programs.large_bias)
    assert by_rank == [[(value, value)] * 2 for value in (16, 26, 36)]


def test_reductions_are_exact_or_within_the_rounding_bound():
    size = 5
    by_rank = Simulator(size).run(programs.random_reductions)
    for (dtype, op), result in by_rank[0].items():
        arrays = [programs.random_input(dtype, rank) for rank in range(size)]
        assert all(other[dtype, op].tobytes() == result.tobytes() for other in by_rank)
        if result.dtype.kind in "iu":
            assert result.tolist() == fold(arrays, op).tolist()
            continue
        wide = [array.astype(np.longdouble if dtype == "float64" else float) for array in arrays]
        exact, scale = fold(wide, op), fold([abs(array) for array in wide], op)
        unit = float(ml_dtypes.finfo(result.dtype).eps) / 2
        bound = 0 if op in ("min", "max") else np.expm1((size + 1) * np.log1p(unit)) * scale
        assert np.isnan(exact).sum() == (1 if op in ("min", "max") else size + 1)
        assert (np.isnan(result) == np.isnan(exact)).all()
        assert not (abs(result.astype(exact.dtype) - exact) > bound).any(), (dtype, op)


@needs_mpi
def test_backends_give_the_same_bits_and_counts():
    def program(world):
        return programs.random_reductions(world), programs.tour(world, [[4, 0, 2], [1, 3]])

    def content(results):
        if isinstance(results, dict | list | tuple):
            return [
                content(r) for r in (results.values() if isinstance(results, dict) else results)
            ]
        return None if results is None else (results.dtype, results.shape, results.tobytes())

    simulator, mpi = Simulator(5), Mpi(5)
    assert content(mpi.run(program)) == content(simulator.run(program))
    assert mpi.usage.link_bytes == simulator.usage.link_bytes
    assert mpi.usage.collectives == simulator.usage.collectives
    assert mpi.usage.peak_memory == simulator.usage.peak_memory


def test_every_collective_on_sub_groups():
    groups = [[4, 0, 2], [1, 3]]
    simulator = Simulator(5)
    by_rank = simulator.run(partial(programs.tour, groups=groups))
    for group in groups:
        arrays = [programs.matrix(member, 2 * len(group)) for member in group]
        for rank, member in enumerate(group):
            block, first = slice(2 * rank, 2 * rank + 2), sum(range(rank))
            expected = {
                "all_reduce": np.max(arrays, axis=0),
                "reduce": sum(arrays) if rank == 1 else None,
                "broadcast": arrays[1],
                "all_gather": np.concatenate(arrays),
                "all_gather_uneven": np.concatenate([a[:r] for r, a in enumerate(arrays)]),
                "reduce_scatter": sum(arrays)[block],
                "reduce_scatter_uneven": sum(arrays)[first : first + rank],
                "all_to_all": np.concatenate([array[block] for array in arrays]),
                "all_to_all_uneven": [a[: rank + r] for r, a in enumerate(arrays)],
                "gather": np.concatenate(arrays) if rank == 1 else None,
                "scatter": arrays[1][block],
                "permute": arrays[rank - 1],
                "exchange": [arrays[rank - 1][::-1], arrays[rank - 1][0] > 1],
                "receive": arrays[0].T if rank == 1 else None,
            }
            np.testing.assert_equal(by_rank[member], expected)
    assert simulator.usage.collectives["all_gather"] == 2


@pytest.mark.parametrize(
    ("values", "dtype", "average"),
    [([100, 100], "int8", -28), ([-3, 0], "int32", -1), ([60000, 60000], "float16", 60000)],
)
def test_average_as_nccl_takes_it(values, dtype, average):
    """An integer sum wraps and is divided towards zero. Floats are scaled before they are added."""
    assert Simulator(2).all_reduce(np.array(values, dtype), "avg") == [average] * 2


def test_each_rank_has_its_own_scalar_which_leaves_the_bias_alone():
    results = Simulator(2).all_reduce([[1.0], [10.0]], "premulsum", [[5.0], [6.0]], scalars=[2, 3])
    assert results == [37, 38]


def test_bias_may_be_the_output():
    def program(world):
        bias = np.full(3, 10.0)
        return world.all_reduce(np.ones(3), bias=bias, out=bias).tolist()

    assert Simulator(2).run(program) == [[12, 12, 12]] * 2


def test_the_simulator_keeps_no_result_alive():
    result = weakref.ref(Simulator(2).all_reduce([[1], [2]])[0])
    assert result() is None


def test_1024_ranks():
    results = Simulator(1024).all_reduce([np.full(1500, rank) for rank in range(1024)])
    assert (np.array(results) == 1023 * 512).all()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda w: w.all_reduce(np.ones(2), "mean"), "unknown operator"),
        (lambda w: w.all_reduce(np.ones(2, np.int16)), "cannot reduce int16"),
        (lambda w: w.all_reduce([1.0]), "expected a numpy array"),
        (lambda w: w.all_reduce(np.ones(2), bias=np.ones(1)), r"bias is float64\[1\]"),
        (lambda w: w.all_reduce(np.ones(2), "premulsum"), "needs a scalar"),
        (lambda w: w.all_reduce(np.ones(2, int), "premulsum", scalar=0.5), "not a value of"),
        (lambda w: w.all_reduce(np.ones(2), out=np.ones(4)[::2]), "contiguous"),
        (lambda w: w.all_reduce(np.ones(2), algorithm="two-level"), "cannot run"),
        (lambda w: w.reduce_scatter(np.ones(3)), "cannot be split evenly"),
        (lambda w: w.gather(np.ones(2), root=2), "no rank 2"),
        (lambda w: w.permute(np.ones(2), [0, 0]), "each of the 2 ranks once"),
        (lambda w: w.split([[0, 1], [1]]), "distinct ranks"),
        (lambda w: w.send(np.ones(2), w.rank), "to itself"),
        (lambda w: w.exchange([(0, np.ones(1))], []), "does not expect"),
        (lambda w: w.exchange([], [(0, None)]), "does not send"),
        (lambda w: w.scatter(np.ones(4), out=np.ones(3)), r"expects float64\[3\]"),
    ],
)
def test_bad_arguments(program, message):
    with pytest.raises(InputError, match=message):
        Simulator(2).run(program)
