"""Sum up the kernels that a backend really ran, and flag those that test less than they seem to."""

from collections import Counter
from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.formats.probes import KernelCount, KernelSummary
from castguard.base.formats.report import Check
from castguard.base.text import counted, listed
from castguard.graph import ops, walk
from castguard.graph.products import fused_operands


def summarize_kernels(graph: gs.Graph, check: Check) -> KernelSummary:
    computing = {node.name: node for node in walk.all_nodes(graph) if _computes_floats(node)}
    ran = [
        (computing[name], row)
        for row in check.kernels
        for name in row.nodes or [row.node]
        if name in computing
    ]
    counts = Counter((row.provider, row.type) for row in check.kernels)
    # A fused kernel has many types. Only that of its heavy op is known.
    typed = [(node, row) for node, row in ran if not row.nodes or walk.op_of(node) in ops.HEAVY]
    widened = (n for n, row in typed if _is_low(n) and row.type == "fp32")
    return KernelSummary(
        backend=check.backend,
        counts=[KernelCount(provider=p, type=t, count=n) for (p, t), n in counts.most_common()],
        widened=list(dict.fromkeys(node.name for node in widened)),
        elsewhere=list(dict.fromkeys(n.name for n, row in ran if "CPU" in row.provider.upper())),
    )


def _is_low(node: gs.Node) -> bool:
    is_heavy = walk.op_of(node) in ops.HEAVY
    return (fused_operands(node)[0] if is_heavy else node.outputs[0]).dtype in dtypes.LOW_PRECISION


def _computes_floats(node: gs.Node) -> bool:
    """A node that only moves values gives the same result wherever it runs."""
    moves = ops.carried_inputs(node) or walk.op_of(node) in (*ops.CASTS, "ConstantOfShape")
    return node.outputs[0].dtype in dtypes.FLOATS and not moves


def kernel_warnings(summary: KernelSummary) -> Iterator[str]:
    if summary.widened:
        yield (
            f"{summary.backend} ran {counted(len(summary.widened), 'low-precision node')} in FP32, "
            f"so its verdict says little about {listed(summary.widened, 3)}."
        )
    widened = set(summary.widened)
    if elsewhere := [name for name in summary.elsewhere if name not in widened]:
        yield (
            f"{summary.backend} left {counted(len(elsewhere), 'float node')} to the CPU: "
            f"{listed(elsewhere, 3)}."
        )
