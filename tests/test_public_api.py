"""The public surface. A released line of public_api.txt may gain words, but never lose one."""

import inspect
from enum import Enum
from pathlib import Path

import shardplan
from shardplan.cli.main import main
from tests.conftest import ROOT


def describe(name, thing):
    """One line for each call, with its arguments, and for each class, with its attributes."""
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing) and issubclass(thing, Enum | Exception):
        yield " ".join([name, *(getattr(thing, "__members__", ()))])
    else:
        words = [w for w in inspect.signature(thing).parameters if not w.startswith("_")]
        if inspect.isclass(thing):
            words += [f".{w}" for w in dir(thing) if not w.startswith("_") and w not in words]
        yield " ".join([name, *words])


def surface():
    commands = [
        " ".join(
            [f"$ {name}", *(word for p in command.params for word in p.opts + p.secondary_opts)]
        )
        for name, command in sorted(main.commands.items())
    ]
    return [*describe("shardplan", shardplan), *commands]


def test_the_surface_is_as_listed():
    assert surface() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_every_name_is_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in shardplan.__all__ if f"`{name}`" not in page] == []


def test_the_planners_share_their_options():
    shared = {
        "--cluster",
        "--memory",
        "--dim",
        "--method",
        "--time-limit",
        "--workers",
        "--seed",
        "-o",
        "--json",
    }
    for name in ("place", "reshard", "shard"):
        assert shared <= {flag for p in main.commands[name].params for flag in p.opts}
        keywords = inspect.signature(getattr(shardplan, name)).parameters
        assert {"input", "cluster", "memory", "headroom", "dims", "options"} <= keywords.keys()
