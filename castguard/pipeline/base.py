"""What a pass and a hook are, the context that they share, and the results that it holds."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import onnx_graphsurgeon as gs

from castguard.analysis.casts import CastScan
from castguard.analysis.cost.work import Sizes
from castguard.analysis.ranges import Limits, Ranges, measure
from castguard.analysis.stress.runner import run_stress_test
from castguard.base import dtypes
from castguard.base.declare import Shapes
from castguard.base.errors import CastguardError
from castguard.base.findings import Finding, Section
from castguard.base.formats.plan import Plan
from castguard.base.formats.report import Conversion, Stage
from castguard.base.formats.target import Dla, Quantization
from castguard.base.options import Options
from castguard.transforms.guards import GuardPolicy, Guards
from castguard.transforms.lowering import Lowering
from castguard.verify.evaluator import Evaluator
from castguard.verify.stress import StressJudge

T = TypeVar("T")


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


@dataclass
class Planned:
    """A plan that waits to be lowered. It is valid only until the graph changes."""

    plan: Plan
    lowering: Lowering
    # By node: why the data cannot show its errors.
    unchecked: dict[str, str]
    # For a DLA: the placement that it leads to, beside that of a plan for a GPU.
    dla: Dla | None = None
    # The plan that lowers all it can. The report shows it beside the chosen one.
    plain: Plan | None = None
    # How its pairs were chosen, unless they are replayed.
    quantization: Quantization | None = None


@dataclass(frozen=True)
class Lowered:
    planned: Planned
    conversion: Conversion


class Context:
    """The run's settings, and what is known so far, by type.

    A user's pass may rely on `options`, `progress`, `ranges`, `analysis`, `give` and `get`.
    """

    def __init__(self, evaluator: Evaluator, opt: Shapes, replayed_plan: Plan | None) -> None:
        """`opt` has the shapes of the inputs that an engine is tuned for."""
        self.opt = opt
        self.evaluator, self.reference = evaluator, evaluator.reference
        self.target, self.progress = evaluator.target, evaluator.progress
        self.options = options = evaluator.options
        self.replayed_plan = replayed_plan
        dtype = dtypes.BY_NAME[options.precision]
        self.limits = Limits(dtype, options.headroom, options.data_max, options.init_max)
        trusted, caches = self.reference.trusted_casts, self.reference.state_outputs
        self.guard_policy = GuardPolicy(options, trusted, caches)
        self._results: dict[type, Any] = {}
        # These are true of the current graph alone.
        self._analyses: dict[type, Any] = {}
        # Until a pass makes them stale, the ranges and the stress test are the reference's.
        self._has_references_ranges = True
        self._stress_judge: StressJudge | None = None
        self._may_give: Collection[type] = ()
        if self.reference.ranges is not None:
            self._analyses[Ranges] = self.reference.ranges

    def get(self, kind: type[T]) -> T | None:
        """Return a result that a pass gave, or an analysis that is still true."""
        found: T | None = self._analyses.get(kind, self._results.get(kind))
        return found

    def need(self, kind: type[T]) -> T:
        """Return a result that the pass `requires`."""
        if (found := self.get(kind)) is None:
            raise CastguardError(f"no earlier pass gave a {kind.__name__}")
        return found

    def give(self, result: object, until_change: bool = False) -> None:
        """Hand on something that the pass `provides`, for good or until the graph changes."""
        if type(result) not in self._may_give:
            name = type(result).__name__
            raise CastguardError(f"it gives a {name} that is not in its `provides`")
        (self._analyses if until_change else self._results)[type(result)] = result

    def analysis(self, kind: type[T], compute: Callable[[], T]) -> T:
        """Return an analysis, computed anew after each change that does not preserve it."""
        if kind not in self._analyses:
            self._analyses[kind] = compute()
        return self.need(kind)

    def ranges(self, graph: gs.Graph) -> Ranges:
        """Return the statistics of the current graph's tensors."""

        def compute() -> Ranges:
            self.progress("measuring ranges")
            self._has_references_ranges = False
            widened = self.reference.widen(self.guards.stripped(graph))
            return measure(widened, [self.reference.samples])

        return self.analysis(Ranges, compute)

    def stressed_ranges(self, graph: gs.Graph) -> Ranges:
        """Return the ranges, with those of the stress inputs unless --stress is off."""
        ranges, reference = self.ranges(graph), self.reference
        if ranges.stress_test is None and self.options.stress == "on":
            self.progress("running the stress test")
            widened = reference.widen(self.guards.stripped(graph))
            ranges.stress_test = run_stress_test(widened, reference.samples, ranges, self.options)
        return ranges

    def stress_judge(self, ranges: Ranges) -> StressJudge | None:
        """Return the judge of the stress test behind these ranges, if any stress input ran."""
        if (test := ranges.stress_test) is None or not test.kinds:
            return None
        if self._stress_judge is None or self._stress_judge.test is not test:
            self._stress_judge = StressJudge(self.evaluator, test, self._has_references_ranges)
        return self._stress_judge

    @contextmanager
    def transaction(self, may_give: Collection[type]) -> Iterator[None]:
        """Undo all that a pass gives, edits or drops here if it raises."""
        before = self._results, self._analyses
        self._results, self._may_give = dict(self._results), may_give
        # A pass that preserves an analysis keeps it up to date in place.
        self._analyses = {kind: copy.copy(each) for kind, each in self._analyses.items()}
        try:
            yield
        except BaseException:
            self._results, self._analyses = before
            raise

    def drop_analyses(self, keep: Collection[type] = ()) -> None:
        self._analyses = {kind: each for kind, each in self._analyses.items() if kind in keep}

    @property
    def guards(self) -> Guards:
        return self.get(Guards) or Guards()

    @property
    def own_casts(self) -> OwnCasts:
        return self.get(OwnCasts) or OwnCasts()

    @property
    def planned(self) -> Planned | None:
        """The plan that the graph follows, or else the one that it is about to."""
        lowered = self.get(Lowered)
        return lowered.planned if lowered else self.get(Planned)

    def sizes(self, ranges: Ranges) -> Sizes:
        """Return the elements and FLOPs of one inference at the profile's opt shapes."""
        counts = (
            ranges.elements[n] / (math.prod(dims) or math.inf) for n, dims in self.opt.items()
        )
        inferences = next(filter(None, counts), len(self.reference.samples))
        return Sizes([ranges, *filter(None, [self.reference.ranges])], inferences)


class Pass(ABC):
    """One job on a graph. Subclass it as a frozen dataclass whose fields are its options.

    When a pass is chosen by name, each field that is named like an option of the run takes that
    option's value.
    """

    name: ClassVar[str]
    # The types of the results that it needs from earlier passes.
    requires: ClassVar[tuple[type, ...]] = ()
    # The types of the results that it may `give`.
    provides: ClassVar[tuple[type, ...]] = ()
    # The types of the analyses that are still true after it has changed the graph.
    preserves: ClassVar[tuple[type, ...]] = ()
    # It fails if it changes the graph.
    only_reads: ClassVar[bool] = False
    # Whether the report has a stage for it when it changed nothing and found nothing.
    is_listed_when_idle: ClassVar[bool] = True
    # The flag that cannot work without this built-in pass, in a run that the pass applies to.
    needed_by: ClassVar[str | None] = None

    def applies_to(self, options: Options) -> bool:
        """Whether the pass belongs in a run with these options."""
        return True

    @abstractmethod
    def run(self, graph: gs.Graph, context: Context) -> Iterable[Finding | Section] | None:
        """Edit `graph` in place. The manager sorts, validates and checks it afterwards."""


def warning(message: str) -> Finding:
    return Finding(message, severity="warning")


class Rejected(CastguardError):
    """A pass fails the run, and `result` says why. The report keeps it; all else is undone."""

    def __init__(self, cause: str, result: object) -> None:
        super().__init__(cause)
        self.result = result


class Hook:
    """Watches a pipeline. Override the methods that you need."""

    def before(self, stage: Stage) -> None:
        """A pass is about to run."""

    def progress(self, text: str) -> None:
        """A pass or a check says what it is doing."""

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        """A pass changed the graph. Raising a CastguardError here blames that pass."""

    def after(self, stage: Stage) -> None:
        """A pass and its checks are over."""

    def failed(self, stage: Stage, error: Exception) -> None:
        """A pass raised, or broke the graph. No later pass runs."""
