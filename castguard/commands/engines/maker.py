"""Build the engine that ships, and compare that very engine where there is a GPU."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.base.formats.bundle import EngineRow, PortRow
from castguard.base.formats.report import Check, Cost
from castguard.commands.engines.bundle import BundleWriter
from castguard.commands.engines.deployment import DeploymentProfile, rows_of
from castguard.graph import ir, ops, plugins, walk
from castguard.graph.products import fused_operands
from castguard.runtime.batching import Feed
from castguard.targets.backend import Backend, Loaded
from castguard.targets.backends import gpu_alerts, start_or_refuse
from castguard.targets.base import Target
from castguard.targets.tensorrt.backend import TensorRTBackend, describe
from castguard.targets.tensorrt.builder import Built, Transform
from castguard.verify.checks import Checker


class EngineMaker:
    def __init__(self, target: Target, scratch: Path) -> None:
        """Start the target's builder. Raises InputError if it is missing."""
        self._builder = TensorRTBackend(target.options.builder, target, scratch)
        self.version = start_or_refuse(self._builder, "builder")
        # The build may come late, in this process, or never.
        self._builder.end_process()
        self.runs = self._builder.runs
        self.alerts = gpu_alerts(self._builder.name, self._builder.gpu_fault)

    def make(
        self,
        name: str,
        source: Path,
        deployment: DeploymentProfile,
        writer: BundleWriter,
        transform: Transform | None = None,
    ) -> tuple[EngineRow, Check]:
        """Build and check one engine. Raises GraphError if it is refused or misses the budget."""
        builder, graph, path = self._builder, deployment.graph, writer.engine_path(name)
        # An engine that ends in a plugin has none of the outputs that the reference has.
        whole, has_tail = plugins.as_shipped(graph), ir.notes_of(graph).tail is not None
        evaluator = None if has_tail else deployment.evaluator
        profiles, narrower = deployment.profiles, deployment.for_the_data
        built = builder.build(whole, profiles, path, transform, not builder.is_portable, narrower)
        deployment.is_narrowed |= built.is_narrowed
        if evaluator is not None and builder.runs and deployment.takes_the_data:
            check = Checker(evaluator).check(graph, _Shipped(builder, path, built))
            if check.is_failure:
                raise GraphError(f"the engine does not pass: {check.detail}")
        else:
            why = "no data" if evaluator is None else "no sample fits its profile; see --batch-size"
            why = "it ends in a plugin" if has_tail else why
            why = why if builder.runs else builder.why_not_run
            check = Check(
                backend=builder.name,
                status="built",
                detail=f"not run ({why}); {describe(graph, built)}",
                tf32=built.tf32,
                cost=Cost(engine_bytes=built.bytes),
                messages=built.messages,
                profile_warning=built.profile_warning,
            )
        if builder.name == "tensorrt-rtx" and not builder.is_portable:
            check.detail += "; built for this GPU alone, which the portable engine leaves out"
        first, *others = map(rows_of, built.profiles)
        row = EngineRow(
            name=name,
            file=path.name,
            source=source.name,
            precision=carried_precisions(graph)[0],
            tf32=built.tf32,
            inputs=[PortRow(**port._asdict()) for port in built.inputs],
            outputs=[PortRow(**port._asdict()) for port in built.outputs],
            profile=first,
            other_profiles=others,
            transformed=transform is not None,
        )
        return row, check


def carried_precisions(graph: gs.Graph) -> list[str]:
    """Return the precisions of the compute-heavy ops, or else of all ops, narrowest first."""
    nodes = walk.all_nodes(graph)
    # Another tool's types count as the nearest scheme.
    quantized = {
        "fp8" if "float8" in name else name.removeprefix("u")
        for node in nodes
        if node.op.endswith("DequantizeLinear")
        and (name := dtypes.name_of(node.inputs[0].dtype)) not in ("int32", "unknown")
    }
    working = [node for node in nodes if walk.op_of(node) in ops.HEAVY] or nodes
    floats = {tensor.dtype for node in working for tensor in (*fused_operands(node), *node.outputs)}
    reduced = sorted(map(dtypes.name_of, floats & dtypes.LOW_PRECISION))
    return [*sorted(quantized), *reduced] or ["fp32"]


class _Shipped(Backend):
    """A backend that runs the engine file that was just built."""

    def __init__(self, builder: TensorRTBackend, path: Path, built: Built) -> None:
        self.name, self._builder, self._path, self._built = builder.name, builder, path, built

    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> AbstractContextManager[Loaded]:
        return self._builder.open(graph, self._path, self._built)
