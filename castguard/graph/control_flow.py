"""The operand layout of If, Loop and Scan."""

import onnx_graphsurgeon as gs

from castguard.graph import walk

LOOPS = ("Loop", "Scan")
BRANCHES = ("then_branch", "else_branch")


class LoopView:
    """A Loop or Scan's tensors by role, as they are when the view is made.

    node inputs:   [trip count, condition]  initial    sequences
    body inputs:   [iteration, condition]   state_in   elements
    body outputs:  [condition]              state_out  collected
    node outputs:                           final      stacked

    Only a Loop has the parts in brackets, and only a Scan has sequences and elements.
    """

    def __init__(self, node: gs.Node) -> None:
        self.node, self.body = node, node.attrs["body"]
        taken, given = (2, 1) if node.op == "Loop" else (0, 0)
        self._input_end = end = len(self.body.inputs) - node.attrs.get("num_scan_inputs", 0)
        self._output_end = given + end - taken
        # What decides how many iterations there are.
        self.controls: list[gs.Tensor] = [*node.inputs[:taken], *self.body.outputs[:given]]
        self.initial: list[gs.Tensor] = node.inputs[taken:end]
        self.state_in: list[gs.Tensor] = self.body.inputs[taken:end]
        self.elements: list[gs.Tensor] = self.body.inputs[end:]
        self.state_out: list[gs.Tensor] = self.body.outputs[given : self._output_end]
        self.collected: list[gs.Tensor] = self.body.outputs[self._output_end :]

    def carry(
        self, initial: gs.Tensor, state_in: gs.Tensor, state_out: gs.Tensor, final: gs.Tensor
    ) -> None:
        """Add a loop-carried value after the others."""
        self.node.inputs.insert(self._input_end, initial)
        self.body.inputs.insert(self._input_end, state_in)
        self.body.outputs.insert(self._output_end, state_out)
        self.node.outputs.insert(len(self.state_in), final)


def loop_of(node: gs.Node) -> LoopView | None:
    """Return the view of a Loop or Scan, or None for any other op."""
    return LoopView(node) if walk.op_of(node) in LOOPS else None


def value_sources(node: gs.Node) -> dict[gs.Tensor, list[gs.Tensor]]:
    """Map each output of a node with bodies, and each input of a body, to the tensors it copies."""
    loop, links = loop_of(node), list[tuple[gs.Tensor, gs.Tensor]]()
    for body in walk.bodies(node):
        results = [*loop.state_out, *loop.collected] if loop else body.outputs
        links += zip(node.outputs, results, strict=False)
        links += zip(body.inputs, node.inputs, strict=False)
    if loop:
        links += zip(loop.state_in, loop.state_out, strict=False)
    sources: dict[gs.Tensor, list[gs.Tensor]] = {}
    for tensor, source in links:
        sources.setdefault(tensor, []).append(source)
    return sources
