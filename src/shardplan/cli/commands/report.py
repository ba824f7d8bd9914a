from pathlib import Path

import click

from shardplan.cli.options import PATH, json_option
from shardplan.cli.terminal import echo


@click.command("report")
@click.argument("subject", type=PATH, metavar="PLAN|RESULTS")
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="FILE",
    help="A page (.html), tables (.md, .tex) or one plot (.svg, .pdf, .png).",
)
@click.option("--baseline", metavar="METHOD", help="Default: greedy, or else the first method.")
@click.option("--by", multiple=True, metavar="COLUMN", help="Group by an attribute or option.")
@click.option("--plot", metavar="NAME", help="Which plot to save. Default: the first.")
@json_option
def command(
    subject: Path,
    output: Path | None,
    baseline: str | None,
    by: tuple[str, ...],
    plot: str | None,
    as_json: bool,
) -> None:
    """Report on a plan file, or on a batch's folder or results.csv.

    Without -o, the main tables are printed.
    """
    from shardplan.cli.display import print_json, print_notes, print_tables
    from shardplan.report.contents import contents_of
    from shardplan.report.writing import write_report

    if output:
        write_report(subject, output, baseline=baseline, by=by, plot=plot)
        click.echo(f"wrote {output}", err=True)
        if as_json:
            print_json({"output": str(output)})
    elif plot:
        raise click.UsageError("--plot needs a file to write, such as -o plot.svg")
    else:
        contents = contents_of(subject, baseline, by)
        if as_json:
            tables = [table._asdict() for table in contents.tables]
            print_json({"lead": contents.lead, "tables": tables, "notes": contents.notes})
        else:
            echo(contents.lead)
            print_tables(contents.tables)
        print_notes(contents.notes)
