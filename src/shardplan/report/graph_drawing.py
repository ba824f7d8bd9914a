"""Draws a graph in lanes, with neighbouring nodes merged where there are many."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from shardplan.planners.views import GraphView
from shardplan.report.figures import GREY, INK, axes, colour, label_lanes, lanes_height, literal

_MOST_SINGLE_NODES = 60
_MOST_NAMED_COLUMNS = 10
_GROUPED_COLUMNS = 32
_MOST_EDGES = 400

Point = tuple[float, float]


def draw_graph(view: GraphView, ax: Axes | None) -> Axes:
    """Draws on `ax` or a new figure, and returns the axes."""
    is_grouped = len(view.names) > _MOST_SINGLE_NODES
    points = _merged(view) if is_grouped else _by_depth(view)
    counts = Counter(points)
    ax = axes(ax, view.title, lanes_height(len(view.lanes), 0.45 if is_grouped else 0.9))
    for lane in range(len(view.lanes)):
        ax.axhspan(lane - 0.46, lane + 0.46, color=colour(lane), alpha=0.08, linewidth=0)
    _draw_edges(ax, _edges(view, is_grouped), points)
    largest = (190 if is_grouped else 110) * min(1, 24 / len(view.lanes)) ** 2
    shares = np.array(list(counts.values())) / max(counts.values())
    x, y = np.array(list(counts)).T
    colours = [colour(round(lane)) for lane in y]
    ax.scatter(x, y, largest * (0.1 + 0.9 * shares), colours, edgecolors="white", zorder=3)
    if is_grouped:
        most = max(counts.values())
        ax.set_xlabel(f"{len(points):,} nodes in run order; a dot holds up to {most:,}")
        ax.xaxis.set_major_formatter("{x:,.0f}")
    else:
        _name_nodes(ax, view.names, points)
        ax.set(xlabel="depth", xticks=[], xlim=(-0.5, x.max() + 0.5))
    label_lanes(ax, view.lanes)
    ax.spines["left"].set_visible(False)
    return ax


def _merged(view: GraphView) -> list[Point]:
    """The nodes of a lane share one point in each slice of the order."""
    width = len(view.names) / _GROUPED_COLUMNS
    return [((node // width + 0.5) * width, lane) for node, lane in enumerate(view.lane_of)]


def _by_depth(view: GraphView) -> list[Point]:
    """Each node at its depth, spread across its lane where several meet."""
    depths = [0] * len(view.names)
    for producer, readers, _ in sorted(view.flows):
        for reader in readers:
            depths[reader] = max(depths[reader], depths[producer] + 1)
    cells = list(zip(depths, view.lane_of, strict=True))
    heights = [(cells[:node].count(c) + 0.5) / cells.count(c) for node, c in enumerate(cells)]
    return [(x, lane + 0.9 * (h - 0.5)) for (x, lane), h in zip(cells, heights, strict=True)]


def _edges(view: GraphView, is_grouped: bool) -> Iterator[tuple[int, int, float]]:
    """A tensor is sent to a lane once, so a grouped graph shows only its first reader there."""
    for producer, readers, size in view.flows:
        firsts = {view.lane_of[reader]: reader for reader in reversed(readers)}
        for reader in firsts.values() if is_grouped else readers:
            yield producer, reader, size


def _draw_edges(ax: Axes, edges: Iterable[tuple[int, int, float]], points: Sequence[Point]) -> None:
    """The heaviest edges, wider for more bytes, and dark where they change lanes."""
    traffic: dict[tuple[Point, Point], float] = defaultdict(float)
    for source, target, size in edges:
        if points[source] != points[target]:
            traffic[points[source], points[target]] += size
    heaviest = sorted(traffic.items(), key=lambda edge: edge[1])[-_MOST_EDGES:]
    for ((x0, y0), (x1, y1)), size in heaviest:
        share = (size / (heaviest[-1][1] or 1)) ** 0.5
        middle = (x0 + x1) / 2
        curve = Path(
            [(x0, y0), (middle, y0), (middle, y1), (x1, y1)], [Path.MOVETO, *[Path.CURVE4] * 3]
        )
        ink = GREY if round(y0) == round(y1) else INK
        style = {"color": ink, "linewidth": 0.5 + 1.5 * share, "alpha": 0.3 + 0.4 * share}
        ax.add_patch(PathPatch(curve, fill=False, **style))


def _name_nodes(ax: Axes, names: Sequence[str], points: Sequence[Point]) -> None:
    """Names the nodes, if there is room."""
    columns = len({x for x, _ in points})
    most_stacked = max(Counter((x, round(y)) for x, y in points).values())
    if columns <= _MOST_NAMED_COLUMNS and most_stacked <= 3:
        for name, point in zip(names, points, strict=True):
            text = literal(name, 110 // columns)
            ax.annotate(text, point, (0, 7), textcoords="offset points", ha="center", size="small")
