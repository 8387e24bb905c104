"""What the built-in passes give to later passes and to the report."""

from dataclasses import dataclass, field

from castguard.analysis.casts import CastScan
from castguard.base.formats.dla import Dla
from castguard.base.formats.plan import Plan
from castguard.base.formats.report import Conversion
from castguard.transforms.lowering import Lowering


@dataclass(frozen=True)
class OwnCasts:
    """The model's own Casts, as they were before any was widened."""

    scans: list[CastScan] = field(default_factory=list)
    widened: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Scales:
    # By tensor name.
    exponents: dict[str, int] = field(default_factory=dict)
    # The nodes that read or write scaled values.
    nodes: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Planned:
    """A plan that waits to be lowered. It is valid only until the graph changes."""

    plan: Plan
    lowering: Lowering
    # For a DLA: the placement that it leads to, beside that of a plan for a GPU.
    dla: Dla | None = None
    # The plan that lowers all it can. The report shows it beside the chosen one.
    plain: Plan | None = None


@dataclass(frozen=True)
class Lowered:
    planned: Planned
    conversion: Conversion
