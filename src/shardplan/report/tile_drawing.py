"""Draws an array's tiles under each of several layouts."""

import math
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from shardplan.model.layouts.boxes import Box, Shape
from shardplan.planners.views import Tiles, TilesView
from shardplan.report.figures import INK, axes, colour, literal

_PANELS_PER_ROW = 4
_PITCH_X, _PITCH_Y = 1.12, 1.42
"""Distances between panels, which are unit squares."""
_DIGIT_WIDTH, _DIGIT_HEIGHT = 0.038, 0.06


def draw_tiles(view: TilesView, ax: Axes | None) -> Axes:
    """Draws one panel for each layout on `ax` or a new figure, and returns the axes."""
    rows = -(-len(view.panels) // _PANELS_PER_ROW)
    ax = axes(ax, "Tiles and the devices that hold them", 0.7 + 2.75 * rows)
    down, across = _directions(view)
    for index, panel in enumerate(view.panels):
        row, column = divmod(index, _PANELS_PER_ROW)
        left, top = column * _PITCH_X, row * _PITCH_Y
        name, *details = (literal(line, 28) for line in panel.caption)
        ax.text(left, top - 0.22, name, size="small", weight="bold")
        ax.text(left, top - 0.04, "\n".join(details), size="small")
        for box, devices in _holders(panel).items():
            (x, width), (y, height) = (_extent(box, view.shape, dims) for dims in (across, down))
            _draw_tile(ax, Rectangle((left + x, top + y), width, height), devices)
    ax.set(xlim=(-0.02, _PANELS_PER_ROW * _PITCH_X - 0.1), ylim=(rows * _PITCH_Y - 0.38, -0.34))
    ax.set(aspect="equal", xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    words = (
        f"{direction}: dim {', then '.join(map(str, dims))}"
        for direction, dims in (("down", down), ("across", across))
        if dims
    )
    ax.set_xlabel("; ".join([f"shape {list(view.shape)}", *words]), loc="left", size="small")
    return ax


def _directions(view: TilesView) -> tuple[list[int], list[int]]:
    """The dims that run down and across. Beyond two, the split ones are dealt out evenly."""
    dims = range(len(view.shape))
    if len(dims) <= 2:
        return list(dims[:1]), list(dims[1:])
    counts = [
        max(len({box[dim] for box in panel.boxes.values()}) for panel in view.panels)
        for dim in dims
    ]
    sides: tuple[list[int], list[int]] = [], []
    for dim in sorted(dims, key=lambda dim: -counts[dim]):
        if counts[dim] > 1:
            min(sides, key=lambda side: math.prod(counts[other] for other in side)).append(dim)
    return sorted(sides[0]), sorted(sides[1])


def _holders(panel: Tiles) -> dict[Box, list[int]]:
    holders = defaultdict(list)
    for device, box in sorted(panel.boxes.items()):
        if all(start < stop for start, stop in box):
            holders[box].append(device)
    return holders


def _extent(box: Box, shape: Shape, dims: Sequence[int]) -> tuple[float, float]:
    """The tile's offset and length in a unit interval that each dim in turn subdivides."""
    offset, length = 0.0, 1.0
    for dim in dims:
        start, stop = box[dim]
        offset += length * start / shape[dim]
        length *= (stop - start) / shape[dim]
    return offset, length


def _draw_tile(ax: Axes, tile: Rectangle, devices: Sequence[int]) -> None:
    """In the colour of the first device that holds it, with their numbers if there is room."""
    x, y, width, height = tile.get_bbox().bounds
    fill, line = (colour(devices[0]), 0.55), min(1.0, 20 * min(width, height))
    tile.set(facecolor=fill, edgecolor=INK, linewidth=line)
    ax.add_artist(tile)
    for text in (",".join(map(str, devices)), f"{devices[0]} +{len(devices) - 1}"):
        for rotation, along, beside in ((0, width, height), (90, height, width)):
            if along >= _DIGIT_WIDTH * len(text) and beside >= _DIGIT_HEIGHT:
                style = {"ha": "center", "va": "center", "rotation": rotation, "size": "x-small"}
                ax.text(x + width / 2, y + height / 2, text, style)
                return
