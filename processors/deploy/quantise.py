"""Quantises a graph's matrix products to 8 bits, with a scale for each token.

onnxruntime's own dynamic quantiser has one scale for a whole batch, so that an answer depends on its company.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

_WEIGHTS = 63  # seven bits a weight: on x86 CPUs without VNNI, eight can overflow the sums
_INPUTS = 127
_CONSTANTS = {"last": np.array([-1]), "one": np.float32(1), "zero": np.uint8(128), "tiny": np.float32(1e-12)}


def _per_token(name: str) -> list[onnx.NodeProto]:
    """Return the nodes that lead from the tensor `name` to `name.int8` and `name.scale`."""
    return [
        helper.make_node("Abs", [name], [f"{name}.abs"]),
        helper.make_node("ReduceMax", [f"{name}.abs", "int8.last"], [f"{name}.max"]),
        helper.make_node("Max", [f"{name}.max", "int8.tiny"], [f"{name}.scale"]),
        helper.make_node("Div", ["int8.range", f"{name}.scale"], [f"{name}.factor"]),
        helper.make_node("Mul", [name, f"{name}.factor"], [f"{name}.scaled"]),
        helper.make_node("QuantizeLinear", [f"{name}.scaled", "int8.one", "int8.zero"], [f"{name}.int8"]),
    ]


def quantise(path: Path, spares_narrowing: bool = False) -> None:
    """Quantise a graph in place. The products of the head, which has few weights and decides much, stay as they are.

    With `spares_narrowing`, so does each layer's last product, whose inputs have a few very large values.
    """
    model = onnx.load(path)
    data = path.with_suffix(".onnx.data")
    graph = model.graph
    nodes = []
    done = set()
    weights = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    if spares_narrowing:
        weights = {name: tensor for name, tensor in weights.items() if tensor.dims[0] <= tensor.dims[1]}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    added = {f"int8.{name}": np.asarray(value) for name, value in {**_CONSTANTS, "range": np.float32(_INPUTS)}.items()}
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights or ranks.get(node.input[0]) != 3:
            nodes.append(node)
            continue
        x, w = node.input
        (y,) = node.output
        values = numpy_helper.to_array(weights[w])
        scale = np.maximum(np.abs(values).max(0), 1e-12) / _WEIGHTS
        added |= {f"{w}.int8": np.rint(values / scale).astype(np.int8), f"{w}.scale": scale / _INPUTS}
        nodes += [] if x in done else _per_token(x)
        done.add(x)
        inputs = [f"{x}.int8", f"{w}.int8", "int8.one", f"{w}.scale", "int8.zero"]
        nodes.append(helper.make_node("MatMulIntegerToFloat", inputs, [f"{y}.scaled"], domain="com.microsoft"))
        nodes.append(helper.make_node("Mul", [f"{y}.scaled", f"{x}.scale"], [y]))
    used = {name for node in nodes for name in node.input}
    tensors = [*graph.initializer, *(numpy_helper.from_array(values, name) for name, values in added.items())]
    kept = [tensor for tensor in tensors if tensor.name in used]
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    is_large = data.exists()
    data.unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=is_large, location=data.name)
