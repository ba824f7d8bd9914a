"""Counts the collectives in the text of a compiled XLA program."""

import math
import re

_OPERATION = re.compile(
    r"= (.*?) (all-gather|all-to-all|collective-permute|reduce-scatter|all-reduce)\((.*)"
)


def collectives(compiled):
    """Each collective's kind, and the bytes that its busiest device receives."""
    found = []
    for result, kind, rest in _OPERATION.findall(compiled.as_text()):
        size = sum(
            int(bits) // 8 * math.prod(int(n) for n in dims.split(",") if n)
            for bits, dims in re.findall(r"[a-z]+(\d+)\w*\[([\d,]*)\]", result)
        )
        if kind == "collective-permute":
            found.append(("permute", size))
            continue
        members = re.search(r"replica_groups=\{\{([\d,]+)\}", rest)[1].count(",") + 1
        lacking = (members - 1) * size
        shares = {"reduce-scatter": lacking, "all-reduce": 2 * lacking // members}
        found.append((kind.replace("-", "_"), shares.get(kind, lacking // members)))
    return found
