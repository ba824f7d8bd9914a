"""NCCL's dtypes and reduction operators, in numpy."""

from enum import auto
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardplan.formats import dtypes
from shardplan.model.communication.collectives import Keyword
from shardplan.model.errors import InputError, some_of, unknown_name

Array = NDArray[Any]

DTYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Cached, since numpy takes microseconds over it and every call needs it."""
    return str(dtype)


def parse_dtype(name: str) -> np.dtype[Any]:
    """One of NCCL's dtypes, by numpy's name, a short one or nccl-tests'."""
    name = dtypes.dtype_name(name)
    if name == "float":  # As in C. Elsewhere it could also mean Python's, which is float64.
        name = "float32"
    if name not in DTYPES:
        raise InputError(unknown_name("dtype", name, DTYPES))
    if name not in np.sctypeDict:  # Every MPI rank would otherwise pay for this slow import.
        import_module("ml_dtypes")
    return np.dtype(name)


class Operator(Keyword):
    SUM = auto()
    PROD = auto()
    MIN = auto()
    MAX = auto()
    AVG = auto()
    PREMULSUM = auto()

    @property
    def ufunc(self) -> np.ufunc:
        """Combines two operands. Integers wrap, and min and max skip a NaN."""
        return _UFUNCS.get(self, np.add)

    def prepare(self, array: Array, num_ranks: int, scalar: float | None) -> Array:
        """What a rank contributes. A float average scales first, so that it cannot overflow."""
        if dtype_name(array.dtype) not in DTYPES:
            raise InputError(f"cannot reduce {array.dtype}; use one of: {some_of(DTYPES, 12)}")
        if (scalar is None) == (self is Operator.PREMULSUM):
            raise InputError("premulsum needs a scalar, and the other operators take none")
        if scalar is not None:
            return _scaled(array, scalar)
        if self is Operator.AVG and not _is_integer(array):
            return _scaled(array, 1 / num_ranks)
        return array

    def finish(self, result: Array, num_ranks: int, bias: Array | None = None) -> None:
        """Divides an integer average towards zero, and then joins the bias."""
        if self is Operator.AVG and _is_integer(result):
            wide = result.astype(np.int64 if result.dtype.kind == "i" else np.uint64)
            result[...] = (wide - np.fmod(wide, num_ranks)) // num_ranks
        if bias is not None:
            with np.errstate(all="ignore"):
                self.ufunc(result, bias, out=result)


_UFUNCS: dict[Operator, np.ufunc] = {
    Operator.PROD: np.multiply,
    Operator.MIN: np.fmin,
    Operator.MAX: np.fmax,
}


def _is_integer(array: Array) -> bool:
    return array.dtype.kind in "iu"


def _scaled(array: Array, scalar: float) -> Array:
    with np.errstate(all="ignore"):
        factor = np.asarray(scalar).astype(array.dtype)
        if _is_integer(array) and factor != scalar:
            raise InputError(f"the scalar {scalar} is not a value of {array.dtype}")
        return np.asarray(array * factor)
