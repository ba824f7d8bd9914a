from pathlib import Path
from typing import Any

import click

from shardplan.cli.options import PATH, pairs, planner_options


@click.command("shard")
@click.argument("input", type=PATH)
@planner_options
@click.option("--context", type=int, metavar="TOKENS", help="The most that a KV cache will hold.")
@click.option(
    "--prompt", type=int, metavar="TOKENS", help="The longest prompt. Default: up to 512."
)
@click.option("--mesh", metavar="N|NxM", help="The mesh shape for a model. Default: the best.")
@click.option(
    "--rule",
    "rules",
    multiple=True,
    metavar="OPERATOR=EQUATION",
    callback=pairs,
    help="A sharding rule, such as 'Hardmax=..._->..._'.",
)
@click.option(
    "--profile",
    type=PATH,
    multiple=True,
    metavar="JSON",
    help="ONNX Runtime's, of the unsplit model.",
)
def command(input: Path, **options: Any) -> None:
    """Choose how each operator is split across devices, within memory.

    INPUT is an ONNX model or an IOPDDL JSON, gzipped or not.
    """
    from shardplan.api.shard_call import shard
    from shardplan.cli.display import run_planner

    run_planner(shard, input, **options)
