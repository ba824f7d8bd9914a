"""Small decoders in the styles that exporters write."""

from tests.conftest import EXAMPLES
from tests.onnx_models import write_model

TINY = EXAMPLES / "tiny_int4_kv.onnx"
"""Four layers from onnxruntime-genai, with two key/value heads of size 32."""

TINY_CACHE_PER_TOKEN = 4 * 2 * (2 * 32 * 4)


def write_unfused(path):
    """One head of plain operators. The cache grows by Concat, and a Shape node reads its past."""
    text = """g (int64[batch, seq] input_ids, int64[batch, seq] position_ids,
                float[batch, 1, before, 8] past_0)
        => (float[batch, seq, 16] logits, float[batch, 1, after, 8] present_0, int64[4] seen)
        <int64[1] one = {1}> {
        [embed] e = Gather(table, input_ids)
        [locate] p = Gather(places, position_ids)
        [add] x = Add(e, p)
        [split] q = Unsqueeze(x, one)
        [measure] seen = Shape(past_0)
        [append] present_0 = Concat<axis=2>(past_0, q)
        [flip] keys = Transpose<perm=[0, 1, 3, 2]>(present_0)
        [score] scores = MatMul(q, keys)
        [mix] mixed = MatMul(scores, present_0)
        [merge] y = Squeeze(mixed, one)
        [head] logits = MatMul(y, words)
    }"""
    return write_model(path, text, {"table": (16, 8), "places": (64, 8), "words": (8, 16)})


def write_multi_head(path):
    """The other contrib operators, with cache names that only the attention node pairs up."""
    packed = ", ".join(str(i * 37 % 256) for i in range(16 * 16))
    text = f"""g (int64[b, s] input_ids, int64[b, s] position_ids,
                 float[b, 2, p, h] k_in, float[b, 2, p, h] v_in)
        => (float[b, s, 16] logits, float[b, 2, t, h] k_out, float[b, 2, t, h] v_out)
        <uint8[16, 16] table = {{{packed}}}> {{
        [embed] e = com.microsoft.GatherBlockQuantized
            <bits=4, block_size=32, gather_axis=0, quantize_axis=1>(table, input_ids, scales)
        [norm] x = com.microsoft.SkipLayerNormalization(e, e, gain)
        [rotate] q = com.microsoft.RotaryEmbedding(x, position_ids, cos, sin)
        [attend] y, k_out, v_out = com.microsoft.MultiHeadAttention
            <num_heads=2, unidirectional=1>(q, q, x, "", "", "", k_in, v_in)
        [head] logits = MatMul(y, words)
    }}"""
    weights = {"scales": (16, 1), "gain": (32,), "cos": (64, 8), "sin": (64, 8), "words": (32, 16)}
    return write_model(path, text, weights)
