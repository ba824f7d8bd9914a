"""The work of fused attention operators.

Each pair of a query and a key gives a score. It costs a multiply-add for each element of a head
of the query and of the value, and a softmax's five operations.
"""

import math

from shardplan.model.operators.work import Call, Work, WorkRule


def cached_attention(cache_at: int) -> WorkRule:
    """The rule for ONNX Runtime's attention with its past at input `cache_at` and the next."""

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
        scratch = 2 * fresh + _score_bytes(call, scores)  # Inputs are transposed, then rotated.
        if attributes.get("kv_num_heads", attributes["num_heads"]) < attributes["num_heads"]:
            scratch += 2 * batch * keys * width * output.bits // 8  # One copy per query head.
        return call.work(4 * output.num_elements * attended + 5 * scores, traffic, scratch)

    return rule


def projecting_attention(past_at: int) -> WorkRule:
    """The rule for attention that first projects its input to queries, keys and values."""

    def rule(call: Call) -> Work:
        tokens, output, past = call.input(0), call.output, call.optional(past_at)
        rows, queries = math.prod(tokens.shape[:-1]), tokens.shape[-2]
        projected = call.input(1).shape[-1]
        keys = queries + (past.shape[3] if past else 0)
        scores = call.operator.attributes["num_heads"] * rows * keys
        query_width = (projected - output.shape[-1]) // 2
        projection = 2 * tokens.num_elements * projected
        attention = 2 * rows * keys * (query_width + output.shape[-1]) + 5 * scores
        packed = rows * projected * output.bits // 8
        traffic = call.bytes_read + call.bytes_written + 2 * packed
        scratch = packed + output.num_bytes + _score_bytes(call, scores)
        return call.work(projection + attention, traffic, scratch)

    return rule


def attention(call: Call) -> Work:
    """The rule for `Attention`, which is one operator in ONNX and another in ONNX Runtime."""
    if call.operator.domain:
        return projecting_attention(past_at=4)(call)
    query, output, past = call.input(0), call.output, call.optional(4)
    heads = query.shape[1] if len(query.shape) == 4 else call.operator.attributes["q_num_heads"]
    keys = call.input(1).shape[-2] + (past.shape[2] if past else 0)
    scores = query.shape[0] * heads * query.shape[-2] * keys
    flops = 2 * (query.num_elements + output.num_elements) * keys + 5 * scores
    return call.work(flops, scratch=_score_bytes(call, scores))


def linear_attention(call: Call) -> Work:
    """For each token and head, a state of key size by value size is updated and then read."""
    key_size = call.input(1).shape[-1] // call.operator.attributes["kv_num_heads"]
    return call.work(2 * key_size * (2 * call.input(2).num_elements + call.output.num_elements))


def _score_bytes(call: Call, scores: int) -> int:
    """Only the 16-bit kernels do without the matrix of scores."""
    return 4 * scores if call.output.bits >= 32 else 0
