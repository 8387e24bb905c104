"""Find passes, run them in order, and call the hooks after each."""

import dataclasses
import logging
import sys
import time
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import metadata

import onnx_graphsurgeon as gs

from castguard.base.errors import CastguardError, GraphError, InputError, suggest
from castguard.base.findings import Section
from castguard.base.formats.report import FindingRow, SectionRow, Stage
from castguard.base.options import DEFAULT_PASSES, Options
from castguard.base.text import one_line
from castguard.graph import edit
from castguard.graph.canonicalize import canonicalize
from castguard.graph.compare import changes_between
from castguard.pipeline.base import Context, Hook, Pass, Rejected

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "castguard.passes"


class PassManager:
    """A pipeline: passes, given as instances or by entry-point name, and hooks that watch them."""

    def __init__(
        self, passes: Iterable[Pass | str] = DEFAULT_PASSES, hooks: Iterable[Hook] = ()
    ) -> None:
        is_text = isinstance(passes, str)
        self.passes = [name.strip() for name in str(passes).split(",")] if is_text else list(passes)
        self.hooks = list(hooks)

    def resolve(self, options: Options) -> list[Pass]:
        """Return the passes that apply. Raises InputError unless each gets what it requires."""
        passes = [_create(item, options) if isinstance(item, str) else item for item in self.passes]
        passes = [step for step in passes if step.applies_to(options)]
        builtins = [_create(name, options) for name in DEFAULT_PASSES]
        for step in (each for each in builtins if each.needed_by and each.applies_to(options)):
            if all(step.name != other.name for other in passes):
                cause = f"{step.needed_by} needs the pass {step.name!r}"
                raise InputError(cause, "Add it to --passes.")
        if not passes:
            step_text = f"The default is {','.join(DEFAULT_PASSES)}."
            raise InputError("--passes is empty for these options", step_text)
        for index, step in enumerate(passes):
            for needed in step.requires:
                if not isinstance(needed, type):
                    cause = f"the pass {step.name!r} requires {needed!r}, which is no type"
                    raise InputError(cause, "List the types of the results that it needs.")
                if _provider(needed, passes[:index]) is None:
                    others = [s for s in (*passes, *builtins) if needed not in s.requires]
                    name = known.name if (known := _provider(needed, others)) else needed.__name__
                    cause = f"the pass {step.name!r} needs {name!r}"
                    raise InputError(cause, "Put that earlier in --passes.")
        return passes


def _provider(needed: type, passes: Sequence[Pass]) -> Pass | None:
    return next((step for step in passes[::-1] if needed in step.provides), None)


class PipelineRun:
    """Runs passes on a graph. `graph`, the last sound one, advances with the context's results."""

    def __init__(self, graph: gs.Graph, context: Context, hooks: Sequence[Hook]) -> None:
        self.graph, self._context, self._hooks = graph, context, hooks
        self.stages: list[Stage] = []
        # A copy that a pass left as it was serves the next.
        self._spare: gs.Graph | None = None

    def run(self, passes: Sequence[Pass]) -> None:
        """Run the passes in order, up to the first that fails."""
        for index, step in enumerate(passes):
            for needed in step.requires:
                if self._context.get(needed) is None:
                    provider = _provider(needed, passes[:index])
                    assert provider is not None
                    why = f"The graph changed after the pass {provider.name!r}, so it ran again."
                    if not self._run_stage(provider, FindingRow(message=why, severity="warning")):
                        return
            if not self._run_stage(step):
                return

    def _run_stage(self, step: Pass, *findings: FindingRow) -> bool:
        stage = Stage(name=step.name, number=len(self.stages) + 1, findings=list(findings))
        self.stages.append(stage)
        log.info("pass %s", step.name)
        for hook in self._hooks:
            hook.before(stage)
        try:
            with self._context.transaction(step.provides):
                if (result := self._apply(step, stage)) is not None:
                    for hook in self._hooks:
                        hook.changed(stage, result)
                    self.graph = result
        except (InputError, OSError, MemoryError):
            raise
        except Exception as error:  # A pass may be anybody's code; the report is still written.
            if isinstance(error, Rejected):
                self._context.give(error.result)
            kind = "" if isinstance(error, CastguardError) else f"{type(error).__name__}: "
            stage.failure = f"{kind}{one_line(error)}"
            for hook in self._hooks:
                hook.failed(stage, error)
            return False
        for hook in self._hooks:
            hook.after(stage)
        has_news = stage.changed or stage.findings or stage.sections
        if not (step.is_listed_when_idle or has_news) and len(self.stages) > 1:
            self.stages.pop()
        return True

    def _apply(self, step: Pass, stage: Stage) -> gs.Graph | None:
        """Return the canonical graph that the pass made, or None if it changed nothing."""
        start = time.perf_counter()
        edited, self._spare = self._spare or edit.clone(self.graph), None
        try:
            for said in step.run(edited, self._context) or ():
                if isinstance(said, Section):
                    stage.sections.append(SectionRow.of(said))
                else:
                    stage.findings.append(FindingRow(**dataclasses.asdict(said)))
                    log.debug("%s: %s", said.node or step.name, said.message)
            if changes_between(self.graph, edited) is None:
                self._spare = edited
                return None
            try:
                edited = canonicalize(edited)
            except GraphError as error:
                raise GraphError(f"it left an invalid graph: {error}") from error
            if (changes := changes_between(self.graph, edited)) is None:
                return None
            if step.only_reads:
                raise GraphError("it changed the graph, though it declares `only_reads`")
            stage.changed, stage.changes = True, changes
            self._context.drop_analyses((*step.preserves, *step.provides))
            return edited
        finally:
            stage.seconds = time.perf_counter() - start


@cache
def _entry_points(search_path: tuple[str, ...]) -> metadata.EntryPoints:
    """Return the registered passes. Cached, as it reads every installed package's metadata."""
    return metadata.entry_points(group=ENTRY_POINT_GROUP)


def _create(name: str, options: Options) -> Pass:
    found = _entry_points(tuple(sys.path))
    if name not in found.names:
        raise InputError(f"there is no pass named {name!r}", suggest(name, sorted(found.names)))
    try:
        kind = found[name].load()
        settings = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        given = {f.name: getattr(options, f.name) for f in settings if hasattr(options, f.name)}
        step: Pass = kind(**given)
    except (ImportError, AttributeError, TypeError) as error:
        cause = f"the pass {name!r} ({found[name].value}) does not load: {one_line(error)}"
        raise InputError(cause, "Reinstall the package that provides it.") from error
    return step
