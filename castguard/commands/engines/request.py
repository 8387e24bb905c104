"""What to build. A request is plain data, checked when it is made."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from castguard.base.declare import option
from castguard.base.errors import InputError
from castguard.base.options import BuilderOptions, Options, ShapeProfile, TargetOptions
from castguard.base.schemes import QUANTIZATION_SCHEMES
from castguard.base.text import counted

if TYPE_CHECKING:
    from castguard.data.sources import Data
    from castguard.graph.load import Model

PRECISIONS = ("fp32", "fp16", "bf16", *QUANTIZATION_SCHEMES)


@dataclass(frozen=True)
class BuildRequest(TargetOptions, BuilderOptions):
    """What `build` is to build. `calib` and `profiles` are empty, or have an entry for each model.

    A model without low precision is first converted, if it has data and `precision` is not fp32.
    `graph_transform(network, engine_index)` may edit each TensorRT network before it is built.
    """

    models: "Sequence[Model]"
    output: str | os.PathLike[str]
    _: KW_ONLY
    precision: str | None = option(None, choices=PRECISIONS)
    profiles: Sequence[ShapeProfile | None] = ()
    calib: "Sequence[Data | None]" = ()
    graph_transform: Callable[[Any, int], object] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.output, str | os.PathLike):
            raise InputError(f"output cannot be {self.output!r}", "Give the bundle's folder.")
        models = (
            Path(m) if isinstance(m, str | os.PathLike) else m for m in _as_tuple(self.models)
        )
        object.__setattr__(self, "models", tuple(models))
        object.__setattr__(self, "output", Path(self.output))
        object.__setattr__(self, "plugins", tuple(map(Path, self.plugins)))
        if not self.models:
            raise InputError("there is no model to build", "Name one or more.")
        for name in ("profiles", "calib"):
            entries = _as_tuple(getattr(self, name)) or (None,) * len(self.models)
            if len(entries) != len(self.models):
                cause = f"{name} has {len(entries)} for {counted(len(self.models), 'model')}"
                raise InputError(cause, "Give one for each model, in their order.")
            object.__setattr__(self, name, entries)
        if not all(isinstance(each, ShapeProfile | None) for each in self.profiles):
            raise InputError("a profile is not a ShapeProfile", "Use castguard.ShapeProfile.")
        if self.graph_transform is not None and not callable(self.graph_transform):
            raise InputError("graph_transform cannot be called", "Give a function, or None.")

    def options_for(self, index: int) -> Options:
        """Return one model's part of the request, as the options of a run."""
        return Options(
            build=True,
            **vars(TargetOptions.part_of(self)),
            **vars(BuilderOptions.part_of(self)),
            **vars(self.profiles[index] or ShapeProfile()),
        )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    is_one = isinstance(value, str | os.PathLike | Mapping | ShapeProfile) or callable(value)
    # An array, a ModelProto or a DataLoader.
    is_one = is_one or any(hasattr(value, name) for name in ("ndim", "graph", "dataset"))
    return (value,) if is_one else tuple(value or ())
