"""Small ONNX models written as text."""

import numpy as np
import onnx
import onnx.parser


def write_model(path, text, weights=None, external=False, opset=18):
    """Saves the graph in `text`, with seeded float weights of the given shapes."""
    opsets = f'"" : {opset}' + ', "com.microsoft" : 1' * ("com.microsoft" in text)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")
    rng = np.random.default_rng(0)
    for name, shape in (weights or {}).items():
        array = (rng.standard_normal(shape) / 8).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=0)
    return path


def write_chain(path, external=False, view="Identity"):
    """Three products, of which the first and last share one 16,384-byte weight."""
    text = f"""chain (float[batch, 64] x) => (float[batch, 64] y) {{
        [first] a = MatMul(x, tied)
        [middle] b = MatMul(a, own)
        [flip] flipped = {view}(tied)
        [last] y = MatMul(b, flipped)
    }}"""
    return write_model(path, text, {"tied": (64, 64), "own": (64, 64)}, external)
