import warnings
from pathlib import Path
from typing import Any

import click

from shardplan.cli.options import PATH, json_option, pairs
from shardplan.cli.terminal import echo


@click.command("batch")
@click.argument("suite", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="Results folder.")
@click.option("--data", type=PATH, metavar="DIR", help="What {data}/ stands for in the suite.")
@click.option("-j", "--jobs", type=int, default=1, help="Runs at once on this machine. Default: 1.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead.")
@click.option(
    "--only", multiple=True, metavar="COLUMN=PATTERN", callback=pairs, help="Select runs."
)
@click.option("--retry", is_flag=True, help="Repeat the runs that failed.")
@click.option("--redo", multiple=True, metavar="METHOD", help="Repeat this method's runs.")
@click.option("--dry-run", is_flag=True, help="Check the suite, and list what would run.")
@json_option
def command(suite: Path, output: Path, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Run a suite of experiments, and write DIR/results.csv.

    Running it again does only what is missing. A run that fails becomes a row with its reason.
    """
    import json

    from shardplan.batch.runner import run_batch
    from shardplan.batch.store import RESULTS
    from shardplan.cli.batch_progress import batch_progress, tally

    with warnings.catch_warnings(), batch_progress() as on_progress:
        warnings.showwarning = lambda message, *_, **__: echo(f"warning: {message}", err=True)
        state = run_batch(suite, output, dry_run=dry_run, on_progress=on_progress, **options)
    if as_json:
        counts = {"ran": state.ran, "reused": state.reused, "pending": len(state.pending)}
        click.echo(json.dumps(counts | {"statuses": state.statuses}))
    elif dry_run:
        for row in state.pending.values():
            echo(f"{row['instance']}  {row['method']}  seed {row['seed']}")
        click.echo(f"{len(state.pending)} to run, {state.reused} already recorded")
    else:
        click.echo(f"{state.ran} run, {state.reused} already recorded: {tally(state)}")
        click.echo(f"wrote {output / RESULTS}", err=True)
