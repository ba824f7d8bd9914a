from pathlib import Path
from typing import Any

import click

from shardplan.cli.options import PATH, backend_option, inputs_option, json_option, seed_option
from shardplan.cli.terminal import echo


@click.command("run")
@click.argument("plan", type=PATH)
@backend_option
@inputs_option
@click.option("--outputs", type=PATH, metavar="OUT.npz", help="Save the plan's outputs.")
@seed_option
@json_option
def command(plan: Path, as_json: bool, **options: Any) -> None:
    """Execute a plan and compare it with the unsplit computation."""
    from shardplan.api.plans import run
    from shardplan.cli.display import print_json
    from shardplan.runtime.backends import owns_output

    report = run(plan, **options)
    if not owns_output(options["backend"]):
        return
    if as_json:
        verdict = {"matches": report.matches, "max_abs_error": report.max_abs_error}
        print_json({**verdict, "collectives": dict(report.collectives), **report.details})
    else:
        counts = ", ".join(f"{count} {kind}" for kind, count in report.collectives.items())
        verdict_text = "matches" if report.matches else "DOES NOT MATCH"
        click.echo(f"{verdict_text}: largest absolute error {report.max_abs_error:.3g}")
        click.echo(f"communication: {counts or 'none'}")
        for name, value in report.details.items():
            echo(f"{name.replace('_', ' ')}: {value}")
    if not report.matches:
        raise click.exceptions.Exit(1)
