"""What a sharding rule is given."""

from dataclasses import dataclass
from typing import Any

from shardplan.model.operators.work import Call


@dataclass(frozen=True)
class Site(Call):
    """An operator where it stands in a model."""

    opset: int

    @property
    def rank(self) -> int:
        """The number of dims of the first input."""
        return len(self.input(0).shape)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.operator.attributes.get(name, default)

    def integers(self, name: str, position: int) -> tuple[int, ...] | None:
        """A list that is an attribute or an input, by opset: () if absent, None if unknown."""
        if (given := self.optional(position)) is None:
            return tuple(self.attribute(name, ()))
        return given.integers if given.num_elements else ()
