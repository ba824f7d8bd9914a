"""The `shardplan` command, and the one place where errors become messages."""

import os
import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from shardplan.cli import commands
from shardplan.model.errors import InputError, ShardplanError
from shardplan.runtime.signals import sigterm_interrupts
from shardplan.solvers.core.environment import SINGLE_THREADED


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # Last, so that a user's heuristic is found but their files never shadow a library.
        sys.path.append(str(Path.cwd()))
        if "numpy" not in sys.modules:
            os.environ.update({**SINGLE_THREADED, **os.environ})  # It lets the solvers fork.
        try:
            with sigterm_interrupts():
                return super().invoke(ctx)
        except ShardplanError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except BrokenPipeError:
            raise  # click ends quietly on it.
        except OSError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(1)
        except MemoryError:
            click.echo("error: out of memory", err=True)
            ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="shardplan")
def main() -> None:
    """Plan how a model runs on several devices, bound how good the plan is, and run it.

    Exit status: 0 done; 1 no plan, or a failed check or comparison; 2 bad input.
    """


for module in pkgutil.iter_modules(commands.__path__):
    main.add_command(import_module(f"{commands.__name__}.{module.name}").command)
