"""Writes a report as a page, as tables or as one plot."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes

from shardplan.formats.files import StrPath, staged
from shardplan.model.errors import InputError, unknown_name
from shardplan.planners.kind import AnyResult
from shardplan.report.contents import Contents, contents_of
from shardplan.report.figures import PICTURE_FORMATS, NothingToPlotError, render
from shardplan.report.markup import is_numeric, to_latex, to_markdown

_TABLE_FORMATS = {"md": to_markdown, "tex": to_latex}
_FORMATS = ("html", *_TABLE_FORMATS, *PICTURE_FORMATS)


def write_report(
    subject: AnyResult | StrPath,
    path: StrPath,
    *,
    baseline: str | None = None,
    by: Sequence[str] = (),
    plot: str | None = None,
) -> None:
    """Reports on a result, a plan file, a results folder or a results.csv.

    Parameters
    ----------
    path
        Its suffix decides what is written: .html is one self-contained page, .md and .tex are the
        tables, and .svg, .pdf and .png are one plot.
    baseline, by
        For results: the method to compare with, and the columns to group by.
    plot
        The name of the plot. The default is the first one on the page.
    """
    path = Path(path).absolute()
    format = path.suffix.lower().removeprefix(".")
    if format not in _FORMATS:
        raise InputError(f"{path.name}: a report's name must end in .{', .'.join(_FORMATS)}")
    if plot and format not in PICTURE_FORMATS:
        raise InputError(f"a single plot is saved as .{', .'.join(PICTURE_FORMATS)}")
    contents = contents_of(subject, baseline, by)
    if format in PICTURE_FORMATS:
        written = render(_one_plot(contents, plot), format)
    elif format in _TABLE_FORMATS:
        tables = (*contents.tables, *contents.details)
        written = "\n".join(map(_TABLE_FORMATS[format], tables)).encode()
    else:
        written = _page(contents).encode()
    with staged(path.parent) as scratch:
        (scratch / path.name).write_bytes(written)


def _applicable_plots(contents: Contents) -> Iterator[tuple[str, Axes]]:
    for name, draw in contents.plots.items():
        with suppress(NothingToPlotError):
            yield name, draw()


def _one_plot(contents: Contents, name: str | None) -> Axes:
    if name is None:
        if first := next(_applicable_plots(contents), None):
            return first[1]
        raise NothingToPlotError("there is nothing to plot")
    if name not in contents.plots:
        raise InputError(unknown_name("plot", name, contents.plots))
    return contents.plots[name]()


def _page(contents: Contents) -> str:
    documents = {name: render(ax, "svg").decode() for name, ax in _applicable_plots(contents)}
    pictures = {name: svg[svg.index("<svg") :] for name, svg in documents.items()}
    environment = Environment(
        loader=PackageLoader("shardplan.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    template = environment.get_template("page.html.jinja")
    return template.render(contents._asdict(), pictures=pictures, is_numeric=is_numeric)
