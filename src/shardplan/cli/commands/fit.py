from dataclasses import asdict
from pathlib import Path

import click

from shardplan.cli.options import PATH, cluster_option, json_option


@click.command("fit")
@click.argument("logs", type=PATH, nargs=-1, required=True)
@cluster_option
@click.option("--collective", metavar="NAME", help="What was measured, if a log does not say.")
@click.option(
    "-o", "--output", type=PATH, required=True, metavar="CLUSTER.toml", help="The result."
)
@json_option
def command(
    logs: tuple[Path, ...], cluster: str | None, collective: str | None, output: Path, as_json: bool
) -> None:
    """Fit a cluster's cost model to measured collectives.

    LOGS hold what nccl-tests, rccl-tests or `shardplan collective` printed, or the CSV or JSON
    that rccl-tests writes with -x.
    """
    from shardplan.api.collectives import fit
    from shardplan.cli.display import print_json
    from shardplan.formats.cluster import write_cluster
    from shardplan.model.units import format_bytes, format_seconds

    if cluster is None:
        raise click.UsageError("name the measured cluster, such as --cluster 8xh100 or 2xcpu")
    fitted = fit(logs, cluster, collective=collective)
    write_cluster(fitted, output, protect=[*logs, Path(cluster)])
    if as_json:
        print_json({"fits": [asdict(curve) for curve in fitted.fits]})
    else:
        for curve in fitted.fits:
            first, last = (
                f"{format_seconds(curve.times[end])} at {format_bytes(curve.sizes[end])}"
                for end in (0, -1)
            )
            ranks = f"{curve.ranks} ranks on {curve.hosts} host(s)"
            click.echo(f"{curve.collective}, {ranks}: {first} to {last}")
    click.echo(f"wrote {output}", err=True)
