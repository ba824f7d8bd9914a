"""The methods that a suite names, and users' functions among them."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardplan.batch.runs import File, Method
from shardplan.batch.schema import MethodSchema
from shardplan.model.errors import InputError
from shardplan.solvers.core.user_methods import import_function


def read_method(entry: MethodSchema) -> Method:
    """A suite's method. A user's function is imported, and its signature checked."""
    name, label = entry.method, entry.label or entry.method
    if ":" not in name and "." not in name:
        if entry.parameters:
            raise InputError(f"method {label!r}: only your own functions take `parameters`")
        return Method(label, name.lower(), entry.options)
    function = import_function(name)
    try:
        inspect.signature(function).bind("problem", "limits", **entry.parameters)
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot call {name}(problem, limits, **parameters): {error}") from error
    return Method(label, name, entry.options, entry.parameters, _sources(name, function))


def _sources(name: str, function: Callable[..., Any]) -> tuple[File, ...]:
    """The module that is named and the one that defines the function, whole, with its helpers."""
    named = name.partition(":")[0] if ":" in name else name.rpartition(".")[0]
    modules = (sys.modules.get(named), inspect.getmodule(function))
    paths = dict.fromkeys(Path(file) for m in modules if (file := getattr(m, "__file__", None)))
    return tuple(File.at(path) for path in paths)
