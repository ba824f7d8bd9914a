"""Writes a sharding plan into its model, as ONNX's multi-device annotations."""

from collections import defaultdict
from pathlib import Path

import onnx_ir as ir

from shardplan.formats.files import staged
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.protobuf import save_model
from shardplan.formats.onnx.session import require_loadable
from shardplan.model.layouts.boxes import Box, Shape
from shardplan.model.layouts.layout import Layout
from shardplan.model.model_sharding.problem import ModelShardingPlan, ModelShardingProblem

_FIRST_IR_VERSION = 11


def write_sharding_specs(
    model: OnnxModel, problem: ModelShardingProblem, plan: ModelShardingPlan, path: Path
) -> list[str]:
    """Gives each operator the layouts in which it reads and writes. Returns notes for the user."""
    options = problem.options[plan.mesh]
    model.require_weights()
    model.ir.ir_version = max(model.ir.ir_version, _FIRST_IR_VERSION)
    taken = {configuration.name for configuration in model.ir.device_configurations}
    name = f"shardplan {plan.mesh}" + (f" ({len(taken) + 1})" if taken else "")
    configuration = ir.ModelConfiguration(name, len(plan.mesh), problem.cluster.names)
    model.ir.device_configurations += (configuration,)
    nodes = {name: node for node, name in model.names.items()}
    for task, strategy in zip(problem.flow.tasks, plan.strategies, strict=True):
        node = nodes[task.operator.name]
        specs = {
            value: _spec(value, known.shape, options.layout(tiling, known))
            for side in (
                (node.inputs, task.operands, strategy.inputs),
                (node.outputs, task.results, strategy.outputs),
            )
            for value, known, tiling in zip(*side, strict=False)
            if value and value.name
        }
        node.device_configurations += (
            ir.NodeDeviceConfiguration(configuration, tuple(specs.values())),
        )
    with staged(path.absolute().parent, protect=model.files) as scratch:
        save_model(model.ir, scratch / path.name)
        return require_loadable([scratch / path.name], model.path)


def _spec(value: ir.Value, shape: Shape, layout: Layout) -> ir.ShardingSpec:
    """Shards are listed row-major. One that several devices hold names a group, below zero."""
    holders: dict[Box, list[int]] = defaultdict(list)
    for device, box in layout.tiles(shape).items():
        holders[box].append(device)
    shards = [tuple(holders[box]) for box in sorted(holders)]
    groups = [
        ir.IndexToDeviceGroupMapEntry(~i, group) for i, group in enumerate(shards) if len(group) > 1
    ]
    return ir.ShardingSpec(
        value,
        tuple(group.key for group in groups) or tuple(device for (device,) in shards),
        tuple(groups),
        tuple(
            ir.ShardedDim(dim, (ir.SimpleShardedDim(shape[dim], parts),))
            for dim, parts in enumerate(layout.counts)
            if parts > 1
        ),
    )
