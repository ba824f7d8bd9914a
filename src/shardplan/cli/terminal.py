"""Lines for the terminal, in which a name from a user's file stays text."""

import click

from shardplan.model.errors import printable


def echo(line: str, *, err: bool = False) -> None:
    """Prints one line with its control characters escaped."""
    click.echo(printable(line), err=err)
