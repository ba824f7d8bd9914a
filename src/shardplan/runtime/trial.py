"""Tries a deployment on a script, and the whole model beside it."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.weight_file import WeightFile
from shardplan.model.hardware.cluster import Cluster
from shardplan.model.result import Source
from shardplan.runtime.compare import RunOptions, RunReport, compare, nan_details
from shardplan.runtime.deployment import Deploy, Deployment, Request
from shardplan.runtime.generation import last_logits
from shardplan.runtime.placed_rank import Part, PlacedRank
from shardplan.runtime.script import Script, make_script
from shardplan.runtime.server import Server

TOKENS = "generated_tokens"


def try_deployment(
    deploy: Deploy, source: Source, cluster: Cluster, options: RunOptions
) -> RunReport:
    """How the outputs of the unoptimised parts compare with the whole model's.

    The outputs of a decoder's step N are named `stepN/NAME`, and its chosen ids `generated_tokens`.
    """
    with Server(deploy, cluster, options.backend) as server:
        model = server.deployment.model
        script = make_script(model, source, options.inputs or {}, options.seed)
        outputs = _follow(server, script)
        cache_bytes = sum(status.cache_bytes_sent for status in server.statuses())
    expected = server.backend.once(partial(_reference, model, script))
    usage = server.ranks.usage
    details: dict[str, Any] = {"bytes_sent": usage.link_bytes.total(), **nan_details(expected)}
    if script.caches:
        details["decode_steps"] = len(script.feeds) - 1
        details["cache_bytes_sent"] = cache_bytes
    if script.sampling:
        details["tokens"] = outputs[TOKENS].tolist()
    return RunReport(*compare(outputs, expected), dict(usage.collectives), outputs, details)


def _reference(model: OnnxModel, script: Script) -> dict[str, Any]:
    def deploy(folder: Path, only: int | None) -> Deployment:
        file = model.path
        if file.is_dir():
            file = folder / "whole.onnx"
            WeightFile(folder / "whole.data").save(model.ir.clone(), file.name)
        inputs = [str(value.name) for value in model.inputs]
        whole = Part(file, 0, inputs, model.output_names, {})
        return Deployment(model, [partial(PlacedRank, [whole], 0)])

    with Server(deploy, 1, "sim") as server:
        return _follow(server, script)


def _follow(server: Server, script: Script) -> dict[str, Any]:
    names = server.deployment.model.output_names
    outputs: dict[str, Any] = {}
    chosen: list[Any] = []
    for step, feeds in enumerate(script.feeds):
        fetch = [name for name in names if not step or name not in script.caches.values()]
        if step:
            feeds = {name: array for name, array in feeds.items() if name not in script.caches}
        if script.sampling and chosen:
            feeds = {**feeds, script.sampling[0]: chosen[-1]}
        made = server.run(Request(feeds, fetch, script.carried(step)))
        prefix = f"step{step}/" if step else ""
        outputs |= {prefix + name: array for name, array in made.items()}
        if script.sampling:
            tokens, logits = script.sampling
            chosen.append(last_logits(made[logits]).argmax(-1)[:, None].astype(feeds[tokens].dtype))
    return outputs | ({TOKENS: np.hstack(chosen)} if chosen else {})
