"""A target's table of limits, and what it says about one node."""

import tomllib
from collections.abc import Iterator
from functools import cache
from importlib import resources

from pydantic import BaseModel, ConfigDict

from castguard.base.formats.dla import Device, NodePlacement
from castguard.graph import walk
from castguard.targets.dla.measures import Measures

Value = bool | int | float | str

_SEVERITY = {"DLA": 0, "unknown": 1, "GPU": 2}


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    ops: tuple[str, ...] = ()
    says: str = ""
    source: str


class OpPlacement(_Entry):
    device: Device


class Limit(_Entry):
    """A limit on one measure. Without `ops`, it applies to every op but `except_ops`."""

    except_ops: tuple[str, ...] = ()
    measure: str
    range: tuple[float, float] | None = None
    values: tuple[Value, ...] = ()
    # Whole results that pass, though their values are outside the range.
    also: tuple[tuple[int, ...], ...] = ()
    outside: Device = "GPU"

    def applies_to(self, op: str) -> bool:
        return op in self.ops if self.ops else op not in self.except_ops

    def allows(self, found: list[Value]) -> bool:
        if self.range is None:
            return all(value in self.values for value in found)
        low, high = self.range
        return tuple(found) in self.also or all(low <= float(value) <= high for value in found)


class LimitTable(BaseModel):
    """One DLA's ops and limits. `loadables` and `weight_bytes` are None where unconfirmed."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    loadables: int | None = None
    weight_bytes: int | None = None
    sources: dict[str, str]
    support: list[OpPlacement]
    limit: list[Limit]

    def place(self, measures: Measures) -> NodePlacement:
        """Return the node's worst placement, preferring one that has a reason."""
        return max(
            self._verdicts(measures), key=lambda row: (_SEVERITY[row.device], bool(row.reason))
        )

    def _verdicts(self, measures: Measures) -> Iterator[NodePlacement]:
        node, op = measures.node, walk.op_of(measures.node)

        def row(device: Device, reason: str, source: str = "", evidence: str = "") -> NodePlacement:
            return NodePlacement(
                node=node.name,
                op=op,
                device=device,
                reason=reason,
                evidence=evidence,
                source=self.sources.get(source, ""),
            )

        entry = next((entry for entry in self.support if op in entry.ops), None)
        if entry is None:
            yield row("unknown", "no source says whether the DLA has this op", evidence=op)
        else:
            yield row(entry.device, entry.says, entry.source)
        for limit in self.limit:
            if not limit.applies_to(op):
                continue
            found = getattr(measures, limit.measure)()
            if not limit.allows(found):
                yield row(limit.outside, limit.says, limit.source, _evidence(limit, found))
                # The later limits are in terms of shapes.
                if limit.measure == "static":
                    return


def _evidence(limit: Limit, found: list[Value]) -> str:
    """Describe the values that break a limit. A boolean would only repeat the limit."""
    if isinstance(found[0], bool):
        return ""
    words = (f"{value:g}" if isinstance(value, float) else str(value) for value in found)
    return f"{limit.measure.replace('_', ' ')} {', '.join(words)}"


@cache
def table_of(target: str) -> LimitTable:
    text = resources.files(__package__).joinpath(f"{target}.toml").read_text("utf-8")
    return LimitTable.model_validate(tomllib.loads(text))
