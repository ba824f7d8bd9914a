"""Small models of the kinds that get sharded."""

import numpy as np
import onnx

from shardplan.formats.onnx.model import OnnxModel
from shardplan.model.model_sharding.dataflow import Dataflow
from shardplan.model.model_sharding.problem import ModelShardingProblem, all_meshes
from shardplan.planners.cluster_arguments import load_cluster
from shardplan.planners.model_sharding.inputs import sharded_graph
from tests.onnx_models import write_model


def problem_of(path, cluster="4xh100", memory=None, dims=None):
    devices = load_cluster(cluster, memory=memory)
    flow = Dataflow(sharded_graph(OnnxModel(path), dims or {}))
    return ModelShardingProblem(flow, devices, all_meshes(len(devices)))


def weight_bytes(path):
    weights = onnx.load(path).graph.initializer
    return sum(onnx.numpy_helper.to_array(weight).nbytes for weight in weights)


def write_mlp(path, width=64):
    text = f"""mlp (float[8, {width}] x) => (float[8, {width}] y) {{
        [up] a = MatMul(x, w1)
        [act] b = Relu(a)
        [down] c = MatMul(b, w2)
        [residual] y = Add(c, x)
    }}"""
    return write_model(path, text, {"w1": (width, 4 * width), "w2": (4 * width, width)})


def write_convnet(path):
    text = """convnet (float[4, 3, 8, 8] image) => (float[4, 16] scores) {
        a = Conv <pads = [1, 1, 1, 1]> (image, k1, b1)
        variance = Abs(spread)
        b = BatchNormalization(a, gain, shift, mean, variance)
        c = Relu(b)
        d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        e = Conv <pads = [1, 1, 1, 1]> (d, k2, b2)
        f = Conv <pads = [1, 1, 1, 1], group = 64> (e, depthwise)
        g = Relu(f)
        h = Conv <pads = [1, 1, 1, 1]> (g, k3, b3)
        i = Add(h, d)
        j = GlobalAveragePool(i)
        k = Flatten(j)
        l = Gemm <transB = 1> (k, head, head_bias)
        scores = Softmax(l)
    }"""
    weights = {"k1": (32, 3, 3, 3), "k2": (64, 32, 3, 3), "k3": (32, 64, 3, 3), "b2": (64,)}
    weights |= dict.fromkeys(["b1", "b3", "gain", "shift", "mean", "spread"], (32,))
    weights |= {"depthwise": (64, 1, 3, 3), "head": (16, 32), "head_bias": (16,)}
    return write_model(path, text, weights)


def write_gpt2_block(path, external=False):
    """As exporters write it: one product for q, k and v, computed shapes and tied embeddings."""
    text = """gpt2 (int64[batch, 8] ids) => (float[batch, 8, 96] logits)
        <int64[2] rows = {-1, 64}, int64[2] heads = {4, 16}, int64[1] width = {64},
         float scale = {0.25}, float hidden = {-10000.0}> {
        tokens = Gather(wte, ids)
        x = Add(tokens, wpe)
        outer = Shape <end = 2> (x)
        by_head = Concat <axis = 0> (outer, heads)
        by_token = Concat <axis = 0> (outer, width)
        n1 = LayerNormalization(x, g1, s1)
        flat1 = Reshape(n1, rows)
        qkv = Gemm(flat1, w_qkv, b_qkv)
        q, k, v = Split <axis = 1, num_outputs = 3> (qkv)
        q4 = Reshape(q, by_head)
        k4 = Reshape(k, by_head)
        v4 = Reshape(v, by_head)
        qh = Transpose <perm = [0, 2, 1, 3]> (q4)
        kh = Transpose <perm = [0, 2, 3, 1]> (k4)
        vh = Transpose <perm = [0, 2, 1, 3]> (v4)
        raw = MatMul(qh, kh)
        scaled = Mul(raw, scale)
        masked = Where(causal, scaled, hidden)
        attention = Softmax(masked)
        mixed = MatMul(attention, vh)
        joined = Transpose <perm = [0, 2, 1, 3]> (mixed)
        flat2 = Reshape(joined, rows)
        projected = Gemm(flat2, w_out, b_out)
        attended = Reshape(projected, by_token)
        y = Add(x, attended)
        n2 = LayerNormalization(y, g2, s2)
        flat3 = Reshape(n2, rows)
        wide = Gemm(flat3, w_up, b_up)
        gate = Tanh(wide)
        active = Mul(wide, gate)
        narrow = Gemm(active, w_down, b_down)
        fed = Reshape(narrow, by_token)
        z = Add(y, fed)
        unembed = Transpose(wte)
        logits = MatMul(z, unembed)
    }"""
    weights = {"wte": (96, 64), "wpe": (8, 64), "w_qkv": (64, 192), "b_qkv": (192,)}
    weights |= {"w_out": (64, 64), "w_up": (64, 256), "b_up": (256,), "w_down": (256, 64)}
    weights |= dict.fromkeys(["g1", "s1", "g2", "s2", "b_out", "b_down"], (64,))
    model = onnx.load(write_model(path, text, weights))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.tri(8, dtype=bool), "causal"))
    onnx.save(model, path, save_as_external_data=external, location="weights.bin")
    return path
