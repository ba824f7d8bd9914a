from pathlib import Path
from typing import Any

import click

from shardplan.cli.options import PATH, planner_options


@click.command("shard")
@click.argument("input", type=PATH)
@planner_options
def command(input: Path, **options: Any) -> None:
    """Choose how each operator is split across devices, under a memory limit.

    INPUT is an ONNX model or an IOPDDL JSON, gzipped or not.
    """
    from shardplan.api.sharding import shard
    from shardplan.cli.display import run_planner

    run_planner(shard, input, **options)
