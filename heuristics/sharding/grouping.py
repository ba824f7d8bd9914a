"""Items that move in groups. Merging, pruning and fixing are all groupings."""

from typing import NamedTuple

import numpy as np

from shardplan.model.arrays import Ints
from shardplan.model.sharding.ragged import offsets, spans


class Grouping(NamedTuple):
    """Whichever value a group takes, each of its items has one entry to match.

    Attributes
    ----------
    groups
        The group of each item.
    sizes
        The number of values of each group.
    entries
        A ragged row per item: its entry for each value of its group. Entries are counted through
        all items.
    """

    groups: Ints
    sizes: Ints
    entries: Ints

    @property
    def lengths(self) -> Ints:
        """Of the rows of `entries`."""
        return self.sizes[self.groups]

    def rows(self, items: Ints) -> Ints:
        """The rows of these items, end to end."""
        return self.entries[spans(offsets(self.lengths)[items], self.lengths[items])]

    def values(self) -> Ints:
        """The value that each of `entries` matches, counted through all groups."""
        return spans(offsets(self.sizes)[self.groups], self.lengths)

    def places(self, labels: Ints) -> Ints:
        """Where in `entries` each item is, given each group's label."""
        return offsets(self.lengths)[:-1] + labels[self.groups]

    def then(self, outer: "Grouping") -> "Grouping":
        """The items' grouping once their groups are grouped in turn."""
        shifts = offsets(self.lengths)[:-1] - offsets(self.sizes)[self.groups]
        places = outer.rows(self.groups) + np.repeat(shifts, outer.lengths[self.groups])
        return Grouping(outer.groups[self.groups], outer.sizes, self.entries[places])
