"""The names of dtypes as people and libraries spell them."""

from typing import Any

_SHORT_NAMES = {
    "half": "float16",
    "double": "float64",
    "bf16": "bfloat16",
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{f"fp{bits}": f"float{bits}" for bits in (4, 8)},
    **dict.fromkeys(("f8e4m3", "fp8_e4m3", "fp8_e4m3fn"), "float8_e4m3fn"),
    **dict.fromkeys(("f8e5m2", "fp8_e5m2"), "float8_e5m2"),
}


def dtype_name(dtype: Any) -> str:
    """Returns numpy's name for a dtype, a scalar type, or text such as "BF16" or "torch.half".

    It does not check that the dtype exists.
    """
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().rpartition(".")[2]
    return _SHORT_NAMES.get(name, name)
