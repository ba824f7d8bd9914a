"""Pickles a search so that users' callbacks behave in another process as they do in this one."""

import io
import site
import sys
import sysconfig
import threading
from functools import cache, cached_property
from pickle import loads
from types import ModuleType
from typing import Any

import cloudpickle

__all__ = ["dumps", "loads"]

_REGISTRY_LOCK = threading.Lock()


def dumps(job: object, with_users_modules: bool) -> bytes:
    """Lambdas and the functions of `__main__` travel by value, with the globals that they use.

    So do those of the user's other modules, if asked. Imported afresh, such a module would lack
    whatever was set in it since, and the solver would prove bounds for some other constraint.
    """
    with _REGISTRY_LOCK, io.BytesIO() as file:
        modules = _users_modules() if with_users_modules else []
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(file).dump(job)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what our own objects have cached. It is large, and some cannot be pickled."""

    def reducer_override(self, thing: Any) -> Any:
        if cached := _cached_properties(type(thing)):  # type: ignore[arg-type]
            state = {name: value for name, value in vars(thing).items() if name not in cached}
            return object.__new__, (type(thing),), state
        return super().reducer_override(thing)


@cache
def _cached_properties(kind: type) -> frozenset[str]:
    if not str(kind.__module__).startswith("shardplan."):
        return frozenset()
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return frozenset(name for name, member in members if isinstance(member, cached_property))


def _users_modules() -> list[ModuleType]:
    """The imported modules that are neither installed nor ours, nor registered by the user."""
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    registered = cloudpickle.list_registry_pickle_by_value()
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name and name not in registered
        if name.partition(".")[0] not in ("shardplan", "__main__")
        if (file := str(vars(module).get("__file__"))).endswith(".py")
        if not file.startswith(installed)
    ]
