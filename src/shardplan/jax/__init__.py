"""Reshard plans on `jax.Array`. This is the only package that imports JAX, which is an extra."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "shardplan.jax needs JAX: pip install 'shardplan[jax]'", name="jax"
    ) from error

from shardplan.jax.calls import apply, reshard_with_intermediate_sharding
from shardplan.jax.function import as_function

__all__ = ["apply", "as_function", "reshard_with_intermediate_sharding"]
