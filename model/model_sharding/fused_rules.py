"""How the fused operators of deployed language models are split. `rules.py` lists them."""

from shardplan.model.model_sharding.site import Site

SKIP_NORM = "..._,..._->..._,..._,..._,..._"


def group_query_attention(site: Site) -> str | None:
    """By batch, and by key heads. Packed queries, keys and values are read whole."""
    if any(site.operator.inputs[12:]):
        return None
    projections = "b_h,b_h,b_h" if site.optional(1) else "b,,"
    groups = site.attribute("kv_num_heads")
    return f"{projections},bh,bh,b,,,,b,bh,h->b_h,bh,bh,bh;h:{groups}"


def multi_head_attention(site: Site) -> str | None:
    """The bias packs three projections, so it is read whole."""
    key = site.optional(1)
    if key is None or len(key.shape) > 4 or any(site.operator.inputs[8:]):
        return None
    keys = "b_h" if len(key.shape) == 3 else "bh"
    batch = _batch_label(site, mask_at=4)
    equation = f"b_h,{keys},{keys},,b,bh,bh,bh->b_h,bh,bh,bh;h:{site.attribute('num_heads')}"
    return equation.replace("b", batch)


def projecting_attention(site: Site) -> str:
    """Its weights pack three projections, so each device takes its heads' columns from them."""
    heads = "_" if site.attribute("qkv_hidden_sizes") else "h"
    equation = "b,,,b,_bh,bh->b_h,_bh".replace("b", _batch_label(site, mask_at=3))
    return f"{equation.replace('h', heads)};h:{site.attribute('num_heads')}"


def _batch_label(site: Site, mask_at: int) -> str:
    """Some masks list starts and ends one after the other, and so cannot be split by batch."""
    mask = site.optional(mask_at)
    return "b" if mask is None or mask.shape[:1] == site.input(0).shape[:1] else "_"


def rotary_embedding(site: Site) -> str:
    """ONNX Runtime's takes positions and then tables. ONNX's takes them the other way round."""
    if site.operator.domain:
        others, table = "b", site.input(2)
    else:
        others, table = ",,b" if site.optional(3) else "b,b", site.input(1)
    if site.rank == 4:
        return f"bh,{others}->bh"
    heads = site.attribute("num_heads") or site.input(0).shape[-1] // (2 * table.shape[-1])
    return f"b_h,{others}->b_h;h:{heads}"


def matmul_n_bits(site: Site) -> str | None:
    """By columns, and by whole blocks of rows.

    At accuracy level 4 the next product rounds its input to 8 bits. That turns the rounding of a
    partial sum into other tokens, so those weights are split by columns alone, which is exact.
    """
    if site.optional(4):
        return None
    blocks, rest = divmod(site.attribute("K"), site.attribute("block_size"))
    per_block = [value for at in (2, 3) if (value := site.optional(at))]
    is_exact = site.attribute("accuracy_level") != 4 and not rest
    if is_exact and all(len(v.shape) == 2 and blocks % v.shape[1] == 0 for v in per_block):
        groups = min(value.shape[1] for value in per_block)
        return f"...k,nk,nk,nk,,n->...n;k:{groups}"
    return "..._,n,n,n,,n->...n"


def gather_block_quantized(site: Site) -> str | None:
    """By the indices' first dim, and by whole blocks of the table's columns."""
    axes = site.attribute("gather_axis", 0), site.attribute("quantize_axis", 1) % site.rank
    if site.rank != 2 or axes != (0, 1) or site.optional(3):
        return None
    blocks, rest = divmod(site.output.shape[-1], site.attribute("block_size", 128))
    return None if rest else f"_h,...,_h->...h;h:{blocks}"
