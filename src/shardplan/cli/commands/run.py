from pathlib import Path
from typing import Any

import click

from shardplan.cli.options import PATH, inputs_option, json_option, seed_option


@click.command("run")
@click.argument("plan", type=PATH)
@click.option("--backend", type=click.Choice(["sim"], case_sensitive=False), default="sim")
@inputs_option
@click.option("--outputs", type=PATH, metavar="OUT.npz", help="Save the plan's outputs.")
@seed_option
@json_option
def command(plan: Path, as_json: bool, **options: Any) -> None:
    """Execute a plan and compare it with the unsplit computation."""
    from shardplan.api.plans import run
    from shardplan.cli.display import print_json

    report = run(plan, **options)
    if as_json:
        verdict = {"matches": report.matches, "max_abs_error": report.max_abs_error}
        print_json({**verdict, "collectives": dict(report.collectives), **report.details})
    else:
        counts = ", ".join(f"{count} {kind}" for kind, count in report.collectives.items())
        verdict_text = "matches" if report.matches else "DOES NOT MATCH"
        click.echo(f"{verdict_text}: largest absolute error {report.max_abs_error:.3g}")
        click.echo(f"communication: {counts or 'none'}")
    if not report.matches:
        raise click.exceptions.Exit(1)
