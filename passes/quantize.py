"""Add INT8 or FP8 Q/DQ pairs to the FP16 graph, as far as the budget allows."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.errors import InputError
from castguard.base.findings import Finding
from castguard.base.formats.quantization import Quantization, QuantizedLayer
from castguard.base.options import QUANTIZE_OPSET, Options
from castguard.base.text import counted
from castguard.graph import ops, walk
from castguard.pipeline.base import Pass
from castguard.pipeline.context import Context
from castguard.pipeline.results import Lowered
from castguard.planning.costs import Costs
from castguard.planning.planner import Reasons
from castguard.planning.quantization.agreement import top1_agreement
from castguard.planning.quantization.calibration import allowed_sites, calibrate
from castguard.planning.quantization.harm import QuantizedLayers
from castguard.planning.search.driver import SearchDriver
from castguard.targets.dla.devices import DEVICES
from castguard.transforms import modelopt
from castguard.transforms.qdq import FORMATS, insert_pairs


@dataclass(frozen=True)
class Quantize(Pass):
    """ModelOpt chooses the pairs and their scales. They are then written into castguard's own
    FP16 graph, since ModelOpt's conversion to FP16 would discard the plan and the guards.
    """

    name = "quantize"
    requires = (Lowered,)
    provides = (Quantization,)
    preserves = (Ranges,)

    def applies_to(self, options: Options) -> bool:
        return options.quantize is not None

    def demanded_by(self, options: Options) -> str | None:
        return "--quantize" if options.quantize else None

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        mode, reference = context.options.quantize, context.reference
        assert mode is not None
        if graph.opset < QUANTIZE_OPSET:
            cause = f"--quantize works on an FP16 graph of opset {QUANTIZE_OPSET} or later"
            raise InputError(cause, "Put `prepare` before `quantize` in --passes.")
        ranges, options = context.ranges(graph), context.options
        simulator = context.evaluator.backends.simulator
        context.progress("calibrating with ModelOpt")
        proposed = calibrate(
            context.fp32(graph), reference.samples, mode, options.target in DEVICES
        )
        sites, reasons = allowed_sites(graph, proposed, context.need(Lowered).planned.plan)
        space = QuantizedLayers(
            graph, sites, FORMATS[mode], Costs(graph, ranges, len(reference.samples), fuses=False)
        )
        driver = SearchDriver(context.evaluator, ranges, options.search_time)
        taken_out = space.take_out(driver, simulator, may_search=options.search_time > 0)
        kept = {name: pairs for name, pairs in sites.items() if name not in taken_out}
        # Validation data, if there is any, comes after the calibration data.
        eval_set = [eval_set for eval_set in reference.eval_sets if not eval_set.state][-1]
        agreement = top1_agreement(space.only(kept), simulator, eval_set)
        insert_pairs(graph, kept, FORMATS[mode])
        layers = _layers(graph, ranges, reasons | taken_out)
        result = Quantization(
            format=mode,
            quantizer=f"ModelOpt {modelopt.installed_version()}",
            calibration=f"max calibration on {counted(len(reference.samples), 'sample')}",
            pairs=sum(node.op == "QuantizeLinear" for node in graph.nodes),
            quantized_share=_quantized_share(layers, ranges),
            full_error=space.full_error,
            top1_agreement=agreement,
            top1_data=counted(len(eval_set.indices), eval_set.unit),
            trials=driver.trials if taken_out else 0,
            layers=layers,
        )
        context.give(result)
        yield Finding(
            f"Quantized the inputs of {counted(len(kept), 'node')}, and took "
            f"{len(taken_out):,} out for the budget."
        )
        for warning in _warnings(result, driver, context):
            yield Finding(warning, severity="warning")


def _layers(graph: gs.Graph, ranges: Ranges, reasons: Reasons) -> list[QuantizedLayer]:
    total = sum(ranges.flops.values()) or 1
    return [
        QuantizedLayer(
            node=node.name,
            op=node.op,
            quantized=node.name not in reasons,
            flops_share=ranges.flops[node.name] / total,
            reason=reasons.get(node.name, ("", ""))[0],
            evidence=reasons.get(node.name, ("", ""))[1],
        )
        for node in walk.all_nodes(graph)
        if walk.op_of(node) in ops.HEAVY
    ]


def _quantized_share(layers: list[QuantizedLayer], ranges: Ranges) -> float | None:
    total = sum(ranges.flops.values())
    return sum(ranges.flops[x.node] for x in layers if x.quantized) / total if total else None


def _warnings(result: Quantization, driver: SearchDriver, context: Context) -> Iterator[str]:
    if driver.ran_out_of_time:
        yield "The search for harmful layers ran out of time. More --search-time may quantize more."
    if not result.quantized_share:
        yield (
            f"No MatMul, Gemm or Conv is in {result.format.upper()}, so expect no gain over FP16. "
            "The report gives each layer's reason."
        )
    elif context.reference.samples.is_random:
        yield "The scales were calibrated on random inputs, so they will not suit real ones."
    elif context.options.validation is None:
        yield (
            "The error was measured on the samples that set the scales. Other data may be "
            "clipped and miss the budget: check with --validation."
        )
