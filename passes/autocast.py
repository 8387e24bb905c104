"""Write a plan without Q/DQ pairs into the graph."""

from castguard.base.options import Options
from castguard.pipeline.lowering import LoweringPass


class AutoCast(LoweringPass):
    name = "autocast"

    def applies_to(self, options: Options) -> bool:
        return options.quantize is None
