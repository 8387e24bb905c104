"""Compare a prediction with where a real engine put its layers."""

from collections.abc import Sequence

from castguard.base.formats.dla import Dla
from castguard.base.formats.report import KernelRow
from castguard.base.text import counted


def engine_differences(prediction: Dla, kernels: Sequence[KernelRow]) -> list[str]:
    """List the nodes that the engine placed otherwise, and a differing number of loadables."""
    # A Reformat runs on the GPU, and names the layer that it serves.
    layers = [row for row in kernels if "Reformat" not in row.op]
    devices = {name: row.provider for row in layers for name in row.nodes}
    differences = [
        f"{row.node!r} is on the {devices[row.node]}; predicted: {row.device}."
        for row in prediction.nodes
        if devices.get(row.node, row.device) != row.device
    ]
    loadables = sum(row.provider == "DLA" for row in layers)
    if loadables != prediction.totals.loadables:
        differences.append(
            f"The engine has {counted(loadables, 'loadable')}; "
            f"predicted: {prediction.totals.loadables}."
        )
    return differences
