from pathlib import Path
from typing import Any

import click

from shardplan.cli.options import PATH, dims_option, inputs_option, json_option, seed_option


@click.command("profile")
@click.argument("model", type=PATH)
@dims_option
@inputs_option
@click.option("--runs", type=click.IntRange(1), default=5, help="Timed runs. Default: 5.")
@click.option("--threads", type=click.IntRange(0), default=0, help="Default: one per core.")
@seed_option
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="Where to write.")
@json_option
def command(model: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Record a model's node times, shapes and memory on this CPU."""
    from shardplan.cli.display import print_json
    from shardplan.planners.placement.onnx.outputs import profile

    stats, times = profile(model, output, **options)
    if as_json:
        print_json({"stats": str(stats), "profile": str(times)})
    else:
        click.echo(f"pass these to `shardplan place`: --stats {stats} --profile {times}")
