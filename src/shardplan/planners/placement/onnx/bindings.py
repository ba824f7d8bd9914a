"""Where a runtime must keep each cache tensor, so that none is copied between tokens."""

from typing import Any

from shardplan.formats.onnx.decoder import Role, find_decoder
from shardplan.formats.onnx.dims import input_shapes
from shardplan.formats.onnx.model import OnnxModel
from shardplan.model.placement.problem import Placement, PlacementProblem
from shardplan.model.result import Source
from shardplan.planners.placement.onnx.placed import placed_nodes


def cache_bindings(
    model: OnnxModel, source: Source, problem: PlacementProblem, placement: Placement
) -> dict[str, Any] | None:
    """Each cache's names, device and shape when full, or None for a model without a cache."""
    if not model.caches:
        return None
    dims, context = dict(source.dims), source.settings.get("context")
    if decoder := find_decoder(model):
        context = context or sum(decoder.lengths(dims))
        dims |= {name: context for name, role in decoder.roles.items() if role is Role.PAST}
    homes = {
        value.name: home
        for (_, node), home in zip(placed_nodes(model, problem), placement, strict=True)
        for value in node.outputs
    }
    shapes = input_shapes(model, dims)
    tensors = []
    for past, present in model.caches.items():
        device = problem.cluster.devices[homes[present.name]]
        tensors.append(
            {
                "past": past.name,
                "present": present.name,
                "device": device.name,
                "kind": device.kind,
                "dtype": past.dtype.numpy().name if past.dtype else None,
                "shape": list(shapes[str(past.name)]),
            }
        )
    shared = source.settings.get("shared_cache", False)
    return {"context": context, "shared": shared, "tensors": tensors}
