"""What all plots share: axes, colours, text and saving."""

import io
import warnings
from collections.abc import Callable, Sequence
from itertools import count

from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from shardplan.model.errors import InputError
from shardplan.report.markup import printable

WIDTH = 9.0
INK, GREY = "#222222", "#9aa0a6"

_LONGEST_LABEL = 32
_PALETTE = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_NO_METADATA = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": {"CreationDate": None},
    "png": {},
}
PICTURE_FORMATS = tuple(_NO_METADATA)


class NothingToPlotError(InputError):
    """The plot does not apply to this plan or these results."""


def axes(ax: Axes | None, title: str, height: float = 3.6) -> Axes:
    """The caller's axes, or else those of a new figure that pyplot does not hold."""
    ax = ax or Figure((WIDTH, height), layout="constrained").add_subplot()
    ax.set_title(literal(title, 110), loc="left", fontsize="medium", fontweight="bold")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def colour(index: int) -> str:
    """The colour of the device or method at this position. The palette repeats."""
    return _PALETTE[index % len(_PALETTE)]


def literal(text: str, longest: int = _LONGEST_LABEL) -> str:
    """A name that matplotlib will not read as a formula, without its middle if it is long."""
    if len(text) > longest:
        text = f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}"
    return printable(text).replace("$", r"\$")


def legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Adds a legend to the right of the plot. Labels are never read as formulas."""
    names = [literal(label) for label in labels]
    ax.legend(handles, names, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)


def format_ticks(axis: Axis, format: Callable[[float], str]) -> None:
    """Labels an axis's ticks with a function of their value."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: format(value) if value else "0"))


def lanes_height(num_lanes: int, each: float = 0.28) -> float:
    """Inches for a figure with this many horizontal lanes."""
    return min(12.0, 1.0 + each * num_lanes)


def label_lanes(ax: Axes, names: Sequence[str]) -> None:
    """Names lanes 0, 1, ... from the top, skipping some where they would overlap."""
    step = next(step for step in count(1) if len(names) <= 48 * step)
    ax.set_yticks(range(0, len(names), step), [literal(name) for name in names[::step]])
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def render(ax: Axes, format: str) -> bytes:
    """The figure as a file's content, with text kept as text, and the same for the same data."""
    figure, content = ax.get_figure(root=True), io.BytesIO()
    assert figure is not None
    with (
        rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardplan", "pdf.fonttype": 42}),
        warnings.catch_warnings(),
    ):
        if format == "svg":  # The viewer's fonts draw the text.
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format=format, dpi=150, metadata=_NO_METADATA[format])
    return content.getvalue()
