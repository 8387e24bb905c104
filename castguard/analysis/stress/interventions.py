"""What is simpler to change inside a running graph than through its inputs."""

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.stress.gauge import Intervention
from castguard.base import dtypes
from castguard.graph import walk
from castguard.runtime.stepper import Live


def reads_a_table(node: gs.Node) -> bool:
    """Whether a node picks rows of a float constant by indices that the data decides."""
    if walk.op_of(node) != "Gather":
        return False
    table, indices = node.inputs
    is_table = isinstance(table, gs.Constant) and table.dtype in dtypes.FLOATS
    return is_table and isinstance(indices, gs.Variable)


def pick_largest_rows(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
    """Each lookup gives its table's largest rows, however its indices were computed."""
    if node is None or not reads_a_table(node):
        return
    (table, indices), axis = (live[tensor] for tensor in node.inputs), node.attrs.get("axis", 0)
    if table.size:
        others = tuple(each for each in range(table.ndim) if each != axis % table.ndim)
        order = np.argsort(np.minimum(table.min(others), -table.max(others)), kind="stable")
        live[outputs[0]] = np.asarray(table.take(np.resize(order, indices.shape), axis))


def forcing(conditions: dict[str, bool]) -> Intervention:
    """These tensors hold these values, so that their Ifs take the branches that no input did."""

    def intervene(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
        for tensor in outputs:
            if tensor.name in conditions:
                live[tensor] = np.full_like(live[tensor], conditions[tensor.name])

    return intervene
