"""The arithmetic, memory traffic and workspace of each operator, from its shapes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardplan.model.cluster import Device
from shardplan.model.errors import InputError
from shardplan.model.graph import Graph, Operator, Value

_UNPACKED_COLUMNS = 32_768
"""How much of a very large quantised weight ONNX Runtime's CUDA kernel unpacks at a time."""


@dataclass(frozen=True)
class Work:
    """What an operator asks of a device. `traffic` and `scratch` are bytes."""

    flops: float
    traffic: float
    dtype: str = "float32"
    scratch: int = 0
    num_kernels: int = 1

    def time(self, device: Device) -> float:
        """Predicted seconds on `device`."""
        further_launches = (self.num_kernels - 1) * device.launch_latency
        return device.compute_time(self.flops, self.traffic, self.dtype) + further_launches


@dataclass(frozen=True)
class Call:
    """An operator together with the values that it reads and writes."""

    operator: Operator
    values: Mapping[str, Value]

    def input(self, position: int) -> Value:
        return self.values[self.operator.inputs[position]]

    def optional(self, position: int) -> Value | None:
        inputs = self.operator.inputs
        return self.input(position) if position < len(inputs) and inputs[position] else None

    def bytes_at(self, *positions: int) -> int:
        """The size of those of these inputs that are given."""
        return sum(value.num_bytes for value in map(self.optional, positions) if value)

    @property
    def output(self) -> Value:
        return self.values[self.operator.writes[0]]

    @property
    def bytes_read(self) -> int:
        return sum(self.values[name].num_bytes for name in self.operator.reads)

    @property
    def bytes_written(self) -> int:
        return sum(self.values[name].num_bytes for name in self.operator.writes)

    def work(self, flops: float, traffic: float | None = None, scratch: int = 0) -> Work:
        """Work in the first input's dtype, touching every input and output once by default."""
        names = self.operator.reads or self.operator.writes
        dtype = self.values[names[0]].dtype if names else "float32"
        touched = self.bytes_read + self.bytes_written if traffic is None else traffic
        return Work(flops, touched, dtype, scratch)


Rule = Callable[[Call], Work]


def operator_work(operator: Operator, values: Mapping[str, Value]) -> Work:
    """Prices an operator by its rule, or as one operation per element if it has none."""
    try:
        work = RULES.get(operator.op_type, _per_element(1))(Call(operator, values))
        if work.flops < 0 or not 0 <= work.scratch <= 2**50:
            raise ValueError("out of range")
    except (LookupError, TypeError, ValueError) as error:
        cause = f"its inputs or attributes do not suit {operator.op_type}, or need over 1 PiB"
        raise InputError(f"node {operator.name!r} cannot be priced: {cause}") from error
    return work


def unpriced_operators(graph: Graph) -> list[str]:
    """The operator types that have no rule."""
    return sorted({kind for op in graph.operators for kind in op.op_types} - RULES.keys())


def _per_element(flops: float) -> Rule:
    def rule(call: Call) -> Work:
        names = call.operator.reads + call.operator.writes
        return call.work(flops * max((call.values[n].num_elements for n in names), default=0))

    return rule


def _matmul(call: Call) -> Work:
    depth = call.input(0).shape[0 if call.operator.attributes.get("transA") else -1]
    return call.work(2 * call.output.num_elements * depth)


def _matmul_n_bits(call: Call) -> Work:
    """For several rows, CUDA first unpacks the weight. The CPU requantises the rows instead."""
    rows, attributes = call.input(0), call.operator.attributes
    depth, width = attributes["K"], attributes["N"]
    unpacked = depth * width * rows.bits // 8 if rows.num_elements > depth else 0
    traffic = call.bytes_read + call.bytes_written + 2 * unpacked
    if unpacked > 2**28 and width > 2 * _UNPACKED_COLUMNS:
        unpacked = unpacked // width * _UNPACKED_COLUMNS
    return call.work(2 * rows.num_elements * width, traffic, max(unpacked, rows.num_bytes))


def _attention(cache_at: int) -> Rule:
    """Fused attention whose past keys and values are inputs `cache_at` and the next."""

    def rule(call: Call) -> Work:
        attributes, output = call.operator.attributes, call.output
        batch, queries, width = output.shape
        key, past = call.optional(1), call.optional(cache_at)
        new_keys = queries if key is None else key.shape[2 if len(key.shape) == 4 else 1]
        keys = new_keys + (past.shape[2] if past else 0)
        window = attributes.get("local_window_size", -1)
        attended = min(keys, window) if window > 0 else keys
        scores = batch * attributes["num_heads"] * queries * keys
        fresh, cached = call.bytes_at(0, 1, 2), call.bytes_at(cache_at, cache_at + 1)
        copied = 0 if call.operator.in_place else 2 * cached
        traffic = 2 * fresh + cached * attended // max(1, keys) + copied + output.num_bytes
        scratch = 2 * fresh  # Transposed, then rotated.
        if output.bits >= 32:  # Only the 16-bit kernels do without the matrix of scores.
            scratch += 4 * scores
        if attributes.get("kv_num_heads", attributes["num_heads"]) < attributes["num_heads"]:
            scratch += 2 * batch * keys * width * output.bits // 8  # One copy per query head.
        return call.work(4 * output.num_elements * attended + 5 * scores, traffic, scratch)

    return rule


def _rotary_embedding(call: Call) -> Work:
    """It reads only its positions' rows of the sine and cosine tables."""
    return call.work(3 * call.output.num_elements, 3 * call.bytes_written)


def _gather_quantized(call: Call) -> Work:
    packed = call.output.num_elements * call.operator.attributes.get("bits", 4) // 8
    return call.work(2 * call.output.num_elements, packed + call.bytes_written)


def _conv(call: Call) -> Work:
    kernel = call.input(3 if call.operator.op_type == "QLinearConv" else 1)
    positions = call.input(0) if call.operator.op_type == "ConvTranspose" else call.output
    return call.work(2 * positions.num_elements * math.prod(kernel.shape[1:]))


def _pool(call: Call) -> Work:
    return call.work(call.output.num_elements * math.prod(call.operator.attributes["kernel_shape"]))


def _recurrent(call: Call) -> Work:
    steps = math.prod(call.input(0).shape[:2])
    return call.work(2 * steps * (call.input(1).num_elements + call.input(2).num_elements))


def _einsum(call: Call) -> Work:
    equation = call.operator.attributes["equation"].replace(" ", "")
    sizes: dict[str, int] = {}
    for position, term in enumerate(equation.split("->")[0].split(",")):
        shape = call.input(position).shape
        head, _, tail = term.partition("...")
        sizes |= zip(head, shape, strict=False)
        sizes |= zip(reversed(tail), reversed(shape), strict=False)
        batch = math.prod(shape[len(head) : len(shape) - len(tail)])
        sizes["..."] = max(sizes.get("...", 1), batch)
    return call.work(2 * math.prod(sizes.values()))


def _control_flow(call: Call) -> Work:
    """The dearest branch of an If, or a loop's body times its trip count (1 if unknown)."""
    operator, trips = call.operator, 1
    if operator.op_type == "Loop" and operator.inputs[0]:
        limit = (call.input(0).integers or (1,))[0]
        trips = max(1, limit) if limit < 2**31 else 1  # Exporters write a huge limit for `while`.
    elif operator.op_type == "Scan":
        trips = call.input(-1).shape[0]
    options = [call.work(0)]
    for body in operator.bodies:
        steps = [operator_work(step, body.values) for step in body.operators]
        written = sum(Call(step, body.values).bytes_written for step in body.operators)
        flops, traffic = sum(s.flops for s in steps), sum(s.traffic for s in steps)
        scratch = written + max((s.scratch for s in steps), default=0)
        kernels = 1 + trips * sum(s.num_kernels for s in steps)
        options.append(Work(trips * flops, trips * traffic, scratch=scratch, num_kernels=kernels))
    dearest = max(options, key=lambda work: (work.flops, work.traffic))
    scratch = max(work.scratch for work in options)
    return Work(dearest.flops, dearest.traffic, scratch=scratch, num_kernels=dearest.num_kernels)


_FAMILIES: dict[str, Rule] = {
    "MatMul MatMulInteger QLinearMatMul Gemm": _matmul,
    "MatMulNBits": _matmul_n_bits,
    "GroupQueryAttention": _attention(cache_at=3),
    "MultiHeadAttention": _attention(cache_at=6),
    "RotaryEmbedding": _rotary_embedding,
    "GatherBlockQuantized": _gather_quantized,
    "Conv ConvInteger QLinearConv ConvTranspose": _conv,
    "MaxPool AveragePool LpPool": _pool,
    "LSTM GRU RNN": _recurrent,
    "Einsum": _einsum,
    "If Loop Scan": _control_flow,
    # Views and shape queries touch no data.
    "Reshape Squeeze Unsqueeze Flatten Identity Dropout Shape Size": lambda call: call.work(0, 0),
    # These read only as much as they write, however large their input is.
    "Gather GatherElements GatherND Slice": lambda call: call.work(0, 2 * call.bytes_written),
    """Transpose Concat Split Expand Tile Pad Cast CastLike Constant ConstantOfShape Range Trilu
    ScatterND ScatterElements DepthToSpace SpaceToDepth""": _per_element(0),
    """Add Sub Mul Div Neg Abs Sign Min Max Sum Mean Mod Clip Relu LeakyRelu PRelu Floor Ceil Round
    Reciprocal Sqrt Equal Less Greater LessOrEqual GreaterOrEqual And Or Xor Not Where IsNaN IsInf
    CumSum NonZero ArgMax ArgMin ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1
    ReduceL2 GlobalAveragePool GlobalMaxPool QuantizeLinear DequantizeLinear""": _per_element(1),
    """Exp Log Pow Erf Tanh Sigmoid Sin Cos Atan Softplus Elu Gelu HardSigmoid HardSwish Resize
    Softmax LogSoftmax LRN BatchNormalization LayerNormalization InstanceNormalization
    GroupNormalization RMSNormalization SimplifiedLayerNormalization DynamicQuantizeLinear
    FastGelu QuickGelu""": _per_element(5),
    "SkipLayerNormalization SkipSimplifiedLayerNormalization BiasGelu": _per_element(6),
}
RULES: dict[str, Rule] = {op: rule for ops, rule in _FAMILIES.items() for op in ops.split()}
