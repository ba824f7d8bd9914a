"""How each operator can be split. `Equation.parse` explains the notation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from string import ascii_letters

from shardplan.model.model_sharding import fused_rules
from shardplan.model.model_sharding.site import Site
from shardplan.model.operators.graph import Operator

Rule = str | Callable[[Site], str | None]
"""An equation, or a function that gives one. None means that the operator runs replicated."""


def rule_name(operator: Operator) -> str:
    """The key of an operator's rule: `MatMul`, or `com.microsoft.Gelu` in another domain."""
    return f"{operator.domain}.{operator.op_type}" if operator.domain else operator.op_type


def _letters(rank: int, whole: Iterable[int] = ()) -> str:
    """A term with a letter for each dim but those in `whole`, which may count from the end."""
    kept = {axis % max(rank, 1) for axis in whole}
    return "".join("_" if dim in kept else ascii_letters[dim] for dim in range(rank))


def _alike(site: Site, term: str) -> str:
    """The same term for every input and output."""
    operator = site.operator
    return "->".join(",".join([term] * len(side)) for side in (operator.inputs, operator.outputs))


def _dropout(site: Site) -> str | None:
    """In training, each tile would draw other random numbers than the whole tensor does."""
    training = site.optional(2)
    return _alike(site, "...") if training is None or training.integers == (0,) else None


def _matmul(site: Site) -> str:
    rows = "m" if site.rank > 1 else ""
    columns = "n" if len(site.input(1).shape) > 1 else ""
    return f"...{rows}k,...k{columns}->...{rows}{columns}"


def _gemm(site: Site) -> str:
    left = "km" if site.attribute("transA") else "mk"
    right = "nk" if site.attribute("transB") else "kn"
    return f"{left},{right},...mn->mn"


def _einsum(site: Site) -> str | None:
    equation: str = site.attribute("equation").replace(" ", "")
    terms = equation.replace("...", "").split("->")[0].split(",")
    has_diagonal = any(len(set(term)) < len(term) for term in terms)
    return equation if "->" in equation and not has_diagonal else None


def _conv(site: Site) -> str:
    groups = site.attribute("group", 1)
    return "nc,mc,m->nm" if groups == 1 else f"ng,g,g->ng;g:{groups}"


def _pool(site: Site) -> str | None:
    return "nc->nc" if len(site.operator.writes) == 1 else None  # Indices count the whole input.


def _reduction(site: Site, additive: bool = False) -> str | None:
    if (axes := site.integers("axes", 1)) is None:
        return None
    everything = () if site.attribute("noop_with_empty_axes") else range(site.rank)
    return _reduced(site, axes or everything, additive)


def _reduced(site: Site, axes: Sequence[int], additive: bool = False) -> str:
    kept = _letters(site.rank, axes)
    output = kept if site.attribute("keepdims", 1) else kept.replace("_", "")
    return f"{_letters(site.rank) if additive else kept}->{output}"


def _softmax(site: Site) -> str:
    if site.opset >= 13:
        return _alike(site, _letters(site.rank, [site.attribute("axis", -1)]))
    return _alike(site, _letters(site.attribute("axis", 1) % site.rank))


def _layer_norm(site: Site) -> str:
    return _alike(site, "..." + "_" * (site.rank - site.attribute("axis", -1) % site.rank))


def _batch_norm(site: Site) -> str | None:
    is_training = site.attribute("training_mode") or len(site.operator.writes) > 1
    return None if is_training or not site.attribute("spatial", 1) else "nc...,c,c,c,c->nc..."


def _attention(site: Site) -> str:
    """By batch, and by key heads together with the query heads that share each of them."""
    if site.rank == 3:
        return f"b_h,b_h,b_h,...bh__,bh,bh,b->b_h,bh,bh,bh;h:{site.attribute('kv_num_heads')}"
    return "bh,bh,bh,...bh__,bh,bh,b->bh,bh,bh,bh"


def _gather(site: Site) -> str:
    table, axis = _letters(site.rank), site.attribute("axis", 0) % site.rank
    indices = _letters(len(site.input(1).shape)).upper()
    lookup = table if site.opset >= 10 else _letters(site.rank, [axis])  # The rewrite needs Mod.
    return f"{lookup},{indices}->{table[:axis]}{indices}{table[axis + 1 :]}"


def _transpose(site: Site) -> str:
    term, order = _letters(site.rank), site.attribute("perm", reversed(range(site.rank)))
    return f"{term}->{''.join(term[dim] for dim in order)}"


def _slice(site: Site) -> str | None:
    if (axes := site.integers("axes", 3)) is None:
        return None
    count = site.input(1).num_elements if site.optional(1) else len(site.attribute("starts"))
    term = _letters(site.rank, axes or range(count))
    return f"{term}->{term}"


def _split(site: Site) -> str:
    term = _letters(site.rank, [site.attribute("axis", 0)])
    return f"{term}->{','.join([term] * len(site.operator.outputs))}"


def _cumulative(site: Site) -> str | None:
    axis = site.input(1).integers
    return None if axis is None else "{0}->{0}".format(_letters(site.rank, axis))


def _reshape(site: Site) -> str | None:
    """Pairs off the shortest runs of dims that hold equally many elements on both sides."""
    if not site.output.num_elements:
        return None
    shapes = site.input(0).shape, site.output.shape
    terms = [["_"] * len(shape) for shape in shapes]
    waiting = [[dim for dim, size in enumerate(shape) if size > 1] for shape in shapes]
    letters = iter(ascii_letters)
    while waiting[0]:
        runs: tuple[list[int], list[int]] = [], []
        elements = [1, 1]
        while not runs[0] or elements[0] != elements[1]:
            side = int(elements[1] < elements[0])
            runs[side].append(waiting[side].pop(0))
            elements[side] *= shapes[side][runs[side][-1]]
        merged = int(len(runs[1]) < len(runs[0]))
        # Where neither run is a single dim, only their leading dims are cut alike.
        parts = runs[1 - merged] if len(runs[merged]) == 1 else runs[1 - merged][:1]
        for dim in parts:
            terms[1 - merged][dim] = next(letters)
        terms[merged][runs[merged][0]] = f"({''.join(terms[1 - merged][dim] for dim in parts)})"
    return "->".join(map("".join, terms))


_FAMILIES: dict[str, Rule] = {
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Sub Sum Tan Tanh Where Xor""": lambda site: _alike(site, "..."),
    "Dropout": _dropout,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv": _conv,
    "AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool": _pool,
    "ReduceSum ReduceMean ReduceL1 ReduceSumSquare": partial(_reduction, additive=True),
    "ReduceMax ReduceMin ReduceProd ReduceL2 ReduceLogSum ReduceLogSumExp": _reduction,
    "ArgMax ArgMin": lambda site: _reduced(site, [site.attribute("axis", 0)]),
    "CumSum": _cumulative,
    "Softmax LogSoftmax": _softmax,
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": "nc,c,c->nc",
    "GroupNormalization LRN": "n->n",
    "Attention": _attention,
    "Gather": _gather,
    "Reshape Flatten Squeeze Unsqueeze": _reshape,
    "Transpose": _transpose,
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda site: _alike(site, _letters(site.rank, [site.attribute("axis")])),
    "Expand CastLike": "...->...",
    "Trilu": "...__->...__",
    "RotaryEmbedding": fused_rules.rotary_embedding,
}
_OF_ONNX_RUNTIME: dict[str, Rule] = {
    "Gelu FastGelu BiasGelu QuickGelu": lambda site: _alike(site, "..."),
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": fused_rules.SKIP_NORM,
    "GroupQueryAttention": fused_rules.group_query_attention,
    "MultiHeadAttention": fused_rules.multi_head_attention,
    "Attention": fused_rules.projecting_attention,
    "RotaryEmbedding": fused_rules.rotary_embedding,
    "MatMulNBits": fused_rules.matmul_n_bits,
    "GatherBlockQuantized": fused_rules.gather_block_quantized,
}
RULES: Mapping[str, Rule] = {
    prefix + op_type: rule
    for prefix, families in (("", _FAMILIES), ("com.microsoft.", _OF_ONNX_RUNTIME))
    for op_types, rule in families.items()
    for op_type in op_types.split()
}
