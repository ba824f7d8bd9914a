"""Damaged and awkward files for the model, statistics and profile readers."""

import json
import os
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

import shardplan
from shardplan import Cluster, InputError
from shardplan.formats.onnx import protobuf as model_reader
from shardplan.formats.onnx.profile import read_profile
from shardplan.formats.onnx.stats import read_stats
from tests.onnx_models import write_chain, write_model
from tests.placement.decoders.models import write_multi_head, write_unfused

SEEDS = range(10 * int(os.environ.get("SHARDPLAN_SEEDS", 8)))
T4 = shardplan.load_cluster("t4+cpu")
ODD_NUMBERS = [0, -1, 1, 3, 99, 2**31, 2**62, -(2**62)]


def place(path, **options):
    return shardplan.place(path, **{"cluster": T4, "method": "ort-greedy", **options})


def damage(message, rng):
    """Removes, repeats or changes one field somewhere in a protobuf message."""

    def fields(message):
        for field, value in message.ListFields():
            yield message, field
            if field.message_type:
                for child in value if field.is_repeated else [value]:
                    yield from fields(child)

    owner, field = rng.choice(list(fields(message)))
    value = getattr(owner, field.name)
    if field.is_repeated and rng.random() < 0.5:
        value.append(rng.choice(list(value)))
    elif field.is_repeated:
        del value[rng.randrange(len(value))]
    elif isinstance(value, str):
        setattr(owner, field.name, rng.choice(["", "x", "logits", "Conv", "Loop", "com.microsoft"]))
    elif isinstance(value, int) and not field.enum_type:
        with suppress(ValueError):
            setattr(owner, field.name, rng.choice(ODD_NUMBERS))
    else:
        owner.ClearField(field.name)


@pytest.mark.parametrize("write", [write_unfused, write_multi_head])
def test_damaged_model_is_planned_or_refused(tmp_path, write):
    path, refused = write(tmp_path / "m.onnx"), 0
    whole = path.read_bytes()
    for seed in SEEDS:
        model = onnx.load_from_string(whole)
        damage(model, random.Random(seed))
        path.write_bytes(model.SerializeToString())
        try:
            result = place(path, context=16)
        except InputError:
            refused += 1
        else:
            for workload in result.problem.workloads:
                figures = [workload.times, workload.sizes, workload.held, workload.scratch]
                assert all((column >= 0).all() for column in figures), seed
    assert 0 < refused < len(SEEDS)


def test_statistics_survive_any_name_order_and_separator(tmp_path):
    for seed in SEEDS:
        rng = random.Random(seed)
        names = ("".join(rng.choices("ab/.,_ é0", k=6)) for _ in range(5))
        rows = {f"n{name}_{rng.getrandbits(64)}": rng.sample(range(2**40), 4) for name in names}
        separator, ending = rng.choice(",;\t"), rng.choice(["\n", "\r\n", "\n\n"])
        table = [["#name", "input_sizes", *"bcd"], *([n, *map(str, r)] for n, r in rows.items())]
        text = ending.join(separator.join(cells) for cells in table)
        (tmp_path / "s.csv").write_bytes(text.encode())
        assert read_stats(tmp_path / "s.csv") == {name: sum(row) for name, row in rows.items()}


def test_damaged_measurements_are_used_or_refused(tmp_path):
    model, refused = write_chain(tmp_path / "m.onnx"), 0
    files = shardplan.profile(model, tmp_path, dims={"batch": 2}, runs=1)
    for file, option in zip(files, ("stats", "profile"), strict=True):
        whole = file.read_text()
        for seed in SEEDS:
            rng = random.Random(seed)
            start = rng.randrange(len(whole))
            inserted = rng.choice(["", "-", "9" * 30, "e999", '"', ",", "\0", "\n", "null"])
            file.write_text(whole[:start] + inserted + whole[start + rng.randint(0, 2) :])
            try:
                assert 0 <= place(model, dims={"batch": 2}, **{option: file}).objective < np.inf
            except InputError as error:
                refused += 1
                assert file.name in str(error) or "belongs to m.onnx" in str(error), seed
    assert 0 < refused < 2 * len(SEEDS)


def test_profile_as_a_trace_viewer_saves_it(tmp_path):
    event = {"cat": "Node", "name": "a_kernel_time", "dur": 5, "args": {"op_name": "Add"}}
    (tmp_path / "p.json").write_text(json.dumps({"traceEvents": [event]}), encoding="utf-8-sig")
    seconds = read_profile(tmp_path / "p.json").find("a", "Add", 0).seconds("cpu")
    assert seconds == pytest.approx(5e-6)


def test_limits(tmp_path, monkeypatch):
    with (tmp_path / "huge.onnx").open("wb") as sparse:
        sparse.truncate(2**31)
    with pytest.raises(InputError, match="limit of 2 GiB"):
        place(tmp_path / "huge.onnx")
    with pytest.raises(InputError, match="limit of 1 PiB"):
        place(write_unfused(tmp_path / "d.onnx"), dims={"batch": 2**39}, context=2**20)
    write_chain(tmp_path / "m.onnx")
    monkeypatch.setattr(model_reader, "MAX_NODES", 3)
    with pytest.raises(InputError, match="may have 3 nodes, not 4"):
        place(tmp_path / "m.onnx")


@pytest.mark.parametrize("location", ["../secret.bin", "/secret.bin", "a\\..\\..\\b", "link.bin"])
@pytest.mark.parametrize("in_attribute", [False, True])
def test_external_data_stays_inside_the_models_folder(
    tmp_path, monkeypatch, location, in_attribute
):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    (tmp_path / "secret.bin").write_bytes(bytes(2**15))
    Path("link.bin").symlink_to(tmp_path / "secret.bin")
    model = onnx.load(write_chain(Path("m.onnx"), external=True), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    if in_attribute:
        tied = model.graph.initializer.pop(0)
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["tied"], value=tied))
    Path("m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        place("m.onnx", dims={"batch": 1})


def test_model_and_data_may_both_be_links_into_one_cache(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    write_chain(tmp_path / "blobs/m.onnx", external=True)
    for name, blob in (("m.onnx", "1a"), ("weights.bin", "2b")):
        (tmp_path / "snapshot" / name).symlink_to(
            (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        )
    assert shardplan.run(place(tmp_path / "snapshot/m.onnx", dims={"batch": 1})).matches


def test_external_constant_travels_with_its_part(tmp_path):
    text = """g (float[2] x) => (float[2] y) { y = Add(x, c) }"""
    model = onnx.load(write_model(tmp_path / "m.onnx", text))
    value = onnx.numpy_helper.from_array(np.float32([3, 4]), "c")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=value))
    external = {"save_as_external_data": True, "convert_attribute": True, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", **external)
    report = shardplan.run(place(tmp_path / "m.onnx"), inputs={"x": np.ones(2)})
    assert report.outputs["y"].tolist() == [4, 5]


@pytest.mark.parametrize("format", ["onnx", "ort"])
def test_names_do_not_steer_exports(tmp_path, format):
    model = onnx.load(write_chain(tmp_path / "m.onnx"))
    model.graph.name = model.graph.node[0].name = "../node"
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    device = shardplan.Device("../device);cpu(", kind="../kind", flops={"float32": 1e9})
    result = place(tmp_path / "m.onnx", cluster=Cluster((device,)), dims={"batch": 1})
    shardplan.export(result, format, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", "weights.bin", "out"}
    for file in (tmp_path / "out").iterdir():
        assert file.name.startswith(("part000.", "device000.", "manifest.", "model."))
        assert str(tmp_path).encode() not in file.read_bytes()
