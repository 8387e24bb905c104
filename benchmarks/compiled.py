"""Anyone's model as TensorRT-RTX compiles it, for the fixed shapes of one sample."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.cost.engine import engine_of
from castguard.analysis.cost.work import Sizes
from castguard.analysis.ranges import RangeObserver, Ranges
from castguard.base.errors import GraphError
from castguard.base.formats.target import EngineFigures
from castguard.base.options import Options
from castguard.base.text import size_text
from castguard.graph import edit, retype
from castguard.graph.model_file import ModelFile
from castguard.runtime.batching import Feed
from castguard.targets.base import target_for
from castguard.targets.tensorrt.backend import TensorRTBackend
from castguard.targets.tensorrt.profile import profile_of
from castguard.verify.reference import build_reference
from models.zoo import ModelPaths


class Figures(NamedTuple):
    compiled: EngineFigures
    predicted: EngineFigures


def first_feed(files: ModelPaths, scratch: Path) -> Feed:
    """The first with no empty input: for an empty cache, a merged decoder's other branch fails."""
    graph, target = ModelFile(files.model).graph, target_for(Options(stress="off", state_steps=1))
    samples = build_reference(graph, files.calib, target, scratch, lambda _: None).samples
    return next(feed for feed in samples if all(np.size(x) for x in feed.values()))


def one_run(graph: gs.Graph, feed: Feed) -> Ranges:
    """The FLOPs and the sizes of a typed graph."""
    widened = edit.clone(graph)
    retype.widen_floats(widened)
    meter = RangeObserver(widened, only=())
    meter.run(feed)
    return meter.close()


def figures_of(graph: gs.Graph, feed: Feed, ranges: Ranges, scratch: Path) -> Figures | None:
    """None if the builder refuses the graph."""
    backend = TensorRTBackend("tensorrt-rtx", target_for(Options()), scratch)
    backend.start()
    try:
        built = backend.build(graph, [profile_of([feed])], scratch / "model.engine")
    except GraphError:
        return None
    sizes = Sizes([ranges], 1)
    compiled = engine_of(graph, sizes, built.layout, built.bytes)
    return Figures(compiled.figures, engine_of(graph, sizes).figures)


def engine_cell(figures: EngineFigures | None) -> str:
    """Kernels, fused attentions, bytes moved and the engine's size."""
    if figures is None:
        return "no engine"
    sizes = (size_text(size or 0) for size in (figures.moved_bytes, figures.engine_bytes))
    return ", ".join(
        [str(figures.kernels), f"{figures.fused_attentions}/{figures.attentions}", *sizes]
    )
