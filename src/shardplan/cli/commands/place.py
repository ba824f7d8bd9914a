from pathlib import Path
from typing import Any

import click

from shardplan.cli.options import PATH, pairs, planner_options


@click.command("place")
@click.argument("input", type=PATH)
@planner_options
@click.option(
    "--objective",
    type=click.Choice(["serial", "throughput", "latency"], case_sensitive=False),
    help="Default: the input's own; serial for ONNX, throughput for the benchmark.",
)
@click.option("--contiguous/--no-contiguous", default=None, help="Form a pipeline of devices.")
@click.option("--stats", type=PATH, metavar="CSV", help="ONNX Runtime's memory statistics.")
@click.option("--profile", type=PATH, metavar="JSON", help="ONNX Runtime's profile.")
@click.option(
    "--pin", "pins", multiple=True, metavar="PATTERN=DEVICE", callback=pairs, help="Fix nodes."
)
@click.option("--colocate", multiple=True, metavar="PATTERN,...", help="Keep nodes together.")
@click.option(
    "--start", type=PATH, metavar="SPLIT|PLAN", help="A warm start. --method start only scores it."
)
def command(input: Path, colocate: tuple[str, ...], **options: Any) -> None:
    """Decide which device runs each node of a model or graph.

    INPUT is an ONNX model, a problem JSON or a placement-benchmark JSON.
    --memory also takes ONNX Runtime's "limit,file".
    """
    from shardplan.api.placement import place
    from shardplan.cli.display import run_planner

    groups = [[pattern.strip() for pattern in group.split(",")] for group in colocate]
    run_planner(place, input, colocate=groups, **options)
