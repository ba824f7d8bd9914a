"""Every strategy of every rule, against the operator run whole by ONNX Runtime."""

import re
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest

from shardplan import InputError
from shardplan.formats.onnx.model import OnnxModel
from shardplan.formats.onnx.session import kernel_session
from shardplan.formats.onnx.shapes.inference import Shapes
from shardplan.model.layouts.boxes import index
from shardplan.model.layouts.layout import Mesh
from shardplan.model.model_sharding.dataflow import Dataflow
from shardplan.model.model_sharding.equation import Equation
from shardplan.model.model_sharding.program import Compute
from shardplan.model.model_sharding.rewrite import LocalOperator
from shardplan.model.model_sharding.rules import RULES
from shardplan.model.model_sharding.strategies import strategies
from shardplan.model.model_sharding.tiling import PARTIAL, to_layout
from shardplan.planners.model_sharding.fragments import Fragments
from shardplan.planners.model_sharding.inputs import sharded_graph
from tests.onnx_models import write_model

MESHES = Mesh({"x": 2}), Mesh({"x": 2, "y": 2})

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu
HardSigmoid HardSwish Identity LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin
Sinh Softplus Softsign Sqrt Tan Tanh"""
BINARY = "Add Div Max Mean Min Mul Pow PRelu Sub Sum"
COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
REDUCTIONS = "Sum Mean L1 SumSquare Max Min Prod L2 LogSum LogSumExp"

# An operand is a random input such as `float[4,2]`, a list of integers such as `{0,1}`, or left
# out. After `->` come the outputs' types, and after `@` an opset.
CASES = [
    *(f"{op}(float[4,2])" for op in UNARY.split()),
    *(f"{op}(float[4,2,2] float[2,1])" for op in BINARY.split()),
    *(f"{op}(int32[4,1] int32[2]) -> bool" for op in COMPARISONS.split()),
    *(f"{op}(bool[4,1] bool[2]) -> bool" for op in ("And", "Or", "Xor")),
    *(f"Bitwise{op}(int32[4,2] int32[2]) -> int32" for op in ("And", "Or", "Xor")),
    *(f"Reduce{op}(float[4,4,2] {{1}})" for op in REDUCTIONS.split()),
    *(f"{op}<kernel_shape=[2,2]>(float[2,4,4,4])" for op in ("AveragePool", "MaxPool", "LpPool")),
    *(f"Global{op}Pool(float[2,4,2,2])" for op in ("Average", "Max")),
    *(f"{op}(float[4,2]) -> bool" for op in ("IsInf", "IsNaN")),
    "Not(bool[4,2]) -> bool",
    "BitwiseNot(int32[4,2]) -> int32",
    'BitShift<direction="LEFT">(uint8[4,2] uint8[2]) -> uint8',
    "Mod<fmod=1>(float[4,2] float[2])",
    "Cast<to=11>(float[4,2]) -> double",
    "CastLike(float[4,2] double[2]) -> double",
    "Clip(float[4,2] - float)",
    "Where(bool[4,1] float[2] float[2,4,2])",
    "Sum(float[4,2] float[2] float[4,1])",
    "MatMul(float[4,4] float[4,4])",
    "MatMul(float[2,1,2,4] float[4,4,2])",
    "MatMul(float[4] float[2,4,2])",
    "MatMul(float[2,2,4] float[4])",
    "MatMul(float[4] float[4])",
    "MatMul(int32[2,4] int32[4,2]) -> int32",
    "Gemm<alpha=0.5,beta=2.0>(float[2,4] float[4,6] float[6])",
    "Gemm<transA=1,transB=1>(float[4,2] float[6,4] float[2,1])",
    "Gemm(float[2,4] float[4,4])",
    "Gemm(float[2,4] float[4,4] float[4]) @9",
    'Einsum<equation="...ij,...jk->...ki">(float[2,2,4] float[2,4,2])',
    'Einsum<equation="ij,k->i">(float[2,4] float[2])',
    "Conv<pads=[1,1,1,1]>(float[2,4,4,4] float[4,4,3,3] float[4])",
    "Conv<group=2>(float[2,8,4] float[4,4,3] float[4])",
    "Conv<group=4>(float[2,4,4] float[8,1,3])",
    "ReduceMean<keepdims=0>(float[2,4,2] {-1,1})",
    "ReduceMean<axes=[-1]>(float[2,4]) @11",
    "ReduceSum<keepdims=0>(float[2,4])",
    "ReduceSum<noop_with_empty_axes=1>(float[2,4])",
    "ArgMax<axis=1>(float[2,4,2]) -> int64",
    "ArgMin<keepdims=0>(float[2,4]) -> int64",
    "CumSum(float[2,4,2] {1})",
    "Softmax<axis=1>(float[2,4,2])",
    "Softmax(float[2,4,2]) @11",
    "LogSoftmax(float[2,4,2])",
    "LayerNormalization(float[2,4,4] float[4] float[4]) -> float float float",
    "LayerNormalization<axis=1>(float[4,2,2] float[2,2])",
    "RMSNormalization(float[2,4,4] float[4])",
    "BatchNormalization(float[2,4,2] float[4] float[4] float[4] float[4])",
    "InstanceNormalization(float[2,4,4] float[4] float[4])",
    "GroupNormalization<num_groups=2>(float[2,4,4] float[4] float[4])",
    "LRN<size=3>(float[2,4,2,2])",
    "Attention<is_causal=1>(float[2,8,2,4] float[2,2,2,4] float[2,2,2,4])",
    "Attention(float[2,4,2,4] float[2,4,2,4] float[2,4,2,4] float[2,4,2,2])",
    "Attention<q_num_heads=2,kv_num_heads=1>(float[2,2,8] float[2,2,4] float[2,2,4] float[2,2])",
    "Attention<q_num_heads=4,kv_num_heads=2>(float[2,2,16] float[2,2,8] float[2,2,8])",
    "Gather(float[8,4] int64[2,4])",
    "Gather<axis=-1>(float[2,8] int32[4])",
    "Gather<axis=1>(float[2,8,2] int64)",
    "Gather(float[8,4] int64[4]) @9",
    "Reshape(float[2,8] {2,2,4})",
    "Reshape(float[2,2,4,1] {4,-1})",
    "Reshape(float[4,6] {6,4})",
    "Reshape(float[2,3,4] {0,12})",
    "Flatten<axis=2>(float[2,2,4])",
    "Squeeze(float[2,1,4])",
    "Unsqueeze(float[2,4] {0,2})",
    "Unsqueeze<axes=[1]>(float[2,4]) @11",
    "Transpose(float[2,4,6])",
    "Transpose<perm=[1,2,0]>(float[2,4,6])",
    "Slice(float[2,4,4] {3} {-9} {1} {-1})",
    "Slice(float[4,4] {1} {3})",
    "Split<axis=1>(float[4,6] {2,4}) -> float float",
    "Concat<axis=-1>(float[4,2,2] float[4,2,4])",
    "Concat<axis=0>(float[0,4] float[2,4])",
    "Expand(float[2,1,4] {2,1,4,4})",
    "Trilu(float[2,4,4])",
    "SimplifiedLayerNormalization(float[4,2,4] float[4])",
    "RotaryEmbedding<num_heads=2>(float[2,3,8] float[2,3,2] float[2,3,2])",
    "RotaryEmbedding(float[2,2,3,4] float[2,3,2] float[2,3,2])",
    *(
        f"com.microsoft.{case}"
        for case in (
            "Gelu(float[4,2])",
            "QuickGelu(float[4,2])",
            "FastGelu(float[4,2] float[2])",
            "BiasGelu(float[4,2] float[2])",
            "SkipLayerNormalization(float[2,2,4] float[2,2,4] float[4] float[4])",
            "SkipSimplifiedLayerNormalization(float[2,2,4] float[2,2,4] float[4])",
            "RotaryEmbedding(float[2,3,8] {1} float[8,2] float[8,2])",
            "Attention<num_heads=2>(float[2,3,8] float[8,24] float[24])",
            "MultiHeadAttention<num_heads=2>(float[2,3,8] float[2,5,8] float[2,5,8] float[24])",
            "MatMulNBits<K=64,N=4,bits=4,block_size=16>(float[2,64] uint8[4,4,8] float[4,4])",
            "MatMulNBits<K=32,N=4,bits=4,block_size=16>(float[3,32] uint8[4,2,8] float[8])",
            "GatherBlockQuantized<block_size=16>(uint8[4,16] {0,3} float[4,2])",
        )
    ),
]


def write_case(path, case):
    call, operands, results, opset = re.fullmatch(
        r"(.*)\((.*)\)(?: -> ([^@]*))?(?: @(\d+))?", case
    ).groups()
    names, inputs, constants = [], [], []
    for number, operand in enumerate(operands.split()):
        names.append("" if operand == "-" else f"in{number}")
        if operand.startswith("{"):
            constants.append(f"int64[{operand.count(',') + 1}] in{number} = {operand}")
        elif operand != "-":
            inputs.append(f"{operand} in{number}")
    outputs = {f"out{n}": dtype for n, dtype in enumerate((results or "float").split())}
    text = f"""case ({", ".join(inputs)}) => ({", ".join(f"{t}[] {n}" for n, t in outputs.items())})
        <{", ".join(constants)}> {{ {", ".join(outputs)} = {call}({", ".join(names)}) }}"""
    return write_model(path, text, opset=int(opset or 23))


def random_array(value, rng, op_type):
    if value.integers is not None:
        return np.array(value.integers, value.dtype).reshape(value.shape)
    if "float" in value.dtype:
        return np.asarray(rng.uniform(0.1, 1, value.shape) + (op_type == "Acosh"), value.dtype)
    low, high = {"bool": (0, 2), "uint8": (0, 4)}.get(value.dtype, (-8, 8))
    return np.asarray(rng.integers(low, high, value.shape), value.dtype)


def run_piece(local, tiles, fragments, sessions):
    instructions = [
        Compute(step, local.values, tuple(c for c in local.constants if c.name in step.inputs))
        for step in local.operators
    ]
    ends = ([local.values[name] for name in names] for names in (tiles, local.on_tiles.outputs))
    model = ir.to_proto(fragments.build(instructions, *ends, {})).SerializeToString()
    return list(sessions(model).run(tiles).values())


@pytest.mark.parametrize("case", CASES)
def test_every_strategy_gives_the_operators_own_result(case, tmp_path):
    path, rng = write_case(tmp_path / "case.onnx", case), np.random.default_rng(0)
    (task,) = Dataflow(sharded_graph(OnnxModel(path), {})).tasks
    arrays = {v.name: random_array(v, rng, task.operator.op_type) for v in task.operands if v.name}
    expected = kernel_session(path.read_bytes()).run(arrays).values()
    fragments, sessions = Fragments(Shapes(OnnxModel(path), {})), cache(kernel_session)
    for mesh in MESHES:
        found = strategies(task, mesh)
        assert len(found) > 1

        def box(value, tiling, device, mesh=mesh):
            return index(to_layout(tiling, len(value.shape), mesh).tiles(value.shape)[device])

        for strategy in found:
            totals = [np.zeros(value.shape) for value in task.results]
            for device in mesh.devices:
                local = LocalOperator(task, strategy, mesh, device)
                operands = zip(local.on_tiles.inputs, task.operands, strategy.inputs, strict=True)
                tiles = {
                    n: np.array(arrays[v.name][box(v, t, device)]) for n, v, t in operands if n
                }
                results = run_piece(local, tiles, fragments, sessions)
                for total, value, tiling, tile in zip(
                    totals, task.results, strategy.outputs, results, strict=True
                ):
                    replicas = mesh.size(to_layout(tiling, len(value.shape), mesh).replicated)
                    assert tile.shape == total[box(value, tiling, device)].shape
                    total[box(value, tiling, device)] += tile / replicas
            for total, reference in zip(totals, expected, strict=True):
                np.testing.assert_allclose(total, reference, 1e-5, 1e-6, err_msg=str(strategy))


def test_the_cases_cover_every_rule():
    in_decoders = {"com.microsoft.GroupQueryAttention"}  # test_session.py runs it with its cache.
    assert {re.match(r"[\w.]+", case).group() for case in CASES} | in_decoders == RULES.keys()


def found_for(case, tmp_path, mesh=MESHES[1]):
    (task,) = Dataflow(sharded_graph(OnnxModel(write_case(tmp_path / "case.onnx", case)), {})).tasks
    return strategies(task, mesh)


def test_grouped_heads_merge_into_one_dim_once_the_major_one_is_used_up(tmp_path):
    """Two key heads on x, each repeated twice on y, become four heads on x and y."""
    assert (((0, 1), (-1, -1)), ((0, 0),)) in found_for("Reshape(float[2,2] {4})", tmp_path)
    assert all(s.inputs[0] != (0, 1) for s in found_for("Reshape(float[4,2] {8})", tmp_path))


def test_a_vocabulary_and_a_contraction_split_into_partial_sums(tmp_path):
    for case in ("Gather(float[8,3] int64[3])", "MatMul(float[3,4] float[4,3])"):
        assert [s.outputs for s in found_for(case, tmp_path, MESHES[0])] == [
            ((-1,),),
            ((PARTIAL,),),
        ]


@pytest.mark.parametrize(
    "case",
    [
        "MaxPool<kernel_shape=[2]>(float[2,2,4]) -> float int64",
        'Einsum<equation="ii->i">(float[4,4])',
        "Hardmax(float[4,4])",
        "Relu(float[3,5])",
    ],
)
def test_what_cannot_be_split_runs_replicated(case, tmp_path):
    assert len(found_for(case, tmp_path)) == 1


@pytest.mark.parametrize("text", ["ab", "a1->a", "aa->a", "abc->a", "......->", "(ab->a"])
def test_a_malformed_equation_is_refused(text):
    with pytest.raises(InputError):
        Equation.parse(text, [(2, 2)], [(2,)])
