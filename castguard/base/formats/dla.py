"""Where a model's nodes are predicted to run on a DLA target. Part of report.json."""

from typing import Literal

from castguard.base.formats.record import Record

# "GPU" means "not on the DLA": without GPU fallback, such a node fails the run.
Device = Literal["DLA", "GPU", "unknown"]


class NodePlacement(Record):
    """A node that computes at run time. What TensorRT folds into a constant is not listed."""

    node: str
    op: str
    device: Device
    # The limit that it breaks, or what is unconfirmed. Nodes with one cause share this text.
    reason: str = ""
    # What this node has instead, such as "kernel is 33x33".
    evidence: str = ""
    # The document that states the limit.
    source: str = ""
    # Its index in `Dla.subgraphs`, if it is on the DLA.
    subgraph: int | None = None


class Subgraph(Record):
    """Nodes that can run on the DLA without a break, and so make one loadable."""

    first: str
    last: str
    nodes: int
    # From 0 to 1, of the heavy ops' FLOPs.
    flops_share: float


class Transition(Record):
    """A tensor that passes between the DLA and the GPU, or between two loadables."""

    tensor: str
    source: Device
    destination: Device
    bytes: int | None = None


class Totals(Record):
    """One plan in figures. Unknown nodes count as off the DLA, unless there is no fallback."""

    dla_nodes: int
    gpu_nodes: int
    unknown_nodes: int
    fp32_nodes: int
    clips: int
    loadables: int
    transitions: int
    # From 0 to 1, of the heavy ops' FLOPs: on the DLA, and in unknown nodes. None without any.
    dla_share: float | None
    unknown_share: float | None


class Dla(Record):
    """The placement, predicted from documented limits. Only `engine_differences` is measured."""

    target: str
    core: int
    gpu_fallback: bool
    # The static shape of each input.
    shapes: dict[str, list[int]]
    totals: Totals
    # The same model under the plan for a GPU, to show beside `totals`.
    without_policy: Totals | None = None
    # What the DLA policy decided otherwise than the plan for a GPU: a sentence by node name.
    policy_changes: dict[str, str] = {}
    nodes: list[NodePlacement]
    subgraphs: list[Subgraph]
    transitions: list[Transition]
    # The flags that a build for this target needs.
    trtexec_flags: list[str] = []
    # Where a real engine placed a node otherwise, in sentences. None if none was built.
    engine_differences: list[str] | None = None
