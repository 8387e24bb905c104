"""Write a synthetic model and its data: python -m benchmarks.generate KIND SIZE FOLDER."""

import itertools
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

RANDOM = np.random.default_rng(0)


def _weight(name: str, shape: tuple[int, ...], fan_in: int) -> onnx.TensorProto:
    return numpy_helper.from_array(
        RANDOM.standard_normal(shape, np.float32) / np.float32(fan_in**0.5), name
    )


def _save(
    nodes: list[onnx.NodeProto],
    weights: list[onnx.TensorProto],
    shape: tuple[int, ...],
    folder: Path,
) -> None:
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", *shape[1:]])]
        for name in ("t0", nodes[-1].output[0])
    ]
    graph = helper.make_graph(nodes, "generated", ends[0], ends[1])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    for weight in weights:
        model.graph.initializer.add().CopyFrom(weight)
    onnx.save(
        model,
        folder / "model.onnx",
        save_as_external_data=True,
        location="weights.bin",
        size_threshold=2**20,
    )
    np.savez(folder / "calib.npz", t0=RANDOM.standard_normal(shape, np.float32))


def convolutions(side: int, samples: int, folder: Path) -> None:
    channels = [3, 32, 32, 32, 32, 3]
    nodes, weights = [], []
    for i, (before, after) in enumerate(itertools.pairwise(channels)):
        weights.append(_weight(f"w{i}", (after, before, 3, 3), before * 9))
        nodes.append(helper.make_node("Conv", [f"t{i}", f"w{i}"], [f"c{i}"], pads=[1] * 4))
        nodes.append(helper.make_node("LeakyRelu", [f"c{i}"], [f"t{i + 1}"], alpha=0.3))
    _save(nodes, weights, (samples, 3, side, side), folder)


def wide_layers(megabytes: int, folder: Path) -> None:
    width = 4096
    layers = -(-megabytes * 10**6 // (4 * width * width))
    nodes = [helper.make_node("MatMul", [f"t{i}", f"w{i}"], [f"t{i + 1}"]) for i in range(layers)]
    _save(
        nodes, [_weight(f"w{i}", (width, width), width) for i in range(layers)], (4, width), folder
    )


def many_nodes(count: int, folder: Path) -> None:
    """Blocks of four nodes that each read the input again, so that error does not pile up."""
    nodes, blocks = [], count // 4
    for i in range(blocks):
        nodes += [
            helper.make_node("MatMul", [f"t{i}", f"w{i}"], [f"m{i}"]),
            helper.make_node("Tanh", [f"m{i}"], [f"h{i}"]),
            helper.make_node("Sigmoid", [f"h{i}"], [f"s{i}"]),
            helper.make_node("Add", [f"s{i}", "t0"], [f"t{i + 1}"]),
        ]
    _save(nodes, [_weight(f"w{i}", (8, 8), 8) for i in range(blocks)], (4, 8), folder)


if __name__ == "__main__":
    kind, size, target = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    if kind == "samples":
        convolutions(224, size, target)
    elif kind == "image":
        convolutions(size, 4, target)
    else:
        {"megabytes": wide_layers, "nodes": many_nodes}[kind](size, target)
