"""A recipe as a plan file stores it: already traced, so that it never depends on name patterns."""

from typing import Any

from pydantic import NonNegativeInt

from shardplan.formats.schema import Schema
from shardplan.formats.shardings import LayoutSchema, encode_layout
from shardplan.model.weight_sync.arrays import Output, Quantization, Tiled
from shardplan.model.weight_sync.changes import Recipe
from shardplan.model.weight_sync.patches import Patch


class _TiledSchema(Schema):
    shape: tuple[NonNegativeInt, ...]
    dtype: str
    layout: LayoutSchema


class _OutputSchema(_TiledSchema):
    patches: tuple[Patch, ...]
    cast: str
    quantization: Quantization | None

    def output(self) -> Output:
        layout = self.layout.layout()
        return Output(self.shape, self.dtype, layout, self.patches, self.cast, self.quantization)


class RecipeSchema(Schema):
    sources: list[_TiledSchema]
    outputs: list[_OutputSchema]

    def recipe(self) -> Recipe:
        return Recipe(
            tuple(Tiled(each.shape, each.dtype, each.layout.layout()) for each in self.sources),
            tuple(each.output() for each in self.outputs),
        )


def encode_recipe(recipe: Recipe) -> dict[str, Any]:
    """The recipe as data that `RecipeSchema` reads back."""
    return {
        key: [array._asdict() | {"layout": encode_layout(array.layout)} for array in arrays]
        for key, arrays in (("sources", recipe.sources), ("outputs", recipe.outputs))
    }
