"""How an option is declared. Its flag, keyword, nightly key and checks all follow from that."""

import collections.abc as abc
import contextlib
import dataclasses
import inspect
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, ClassVar, Literal, Self, TypeVar, dataclass_transform, get_args, get_origin

from castguard.base.errors import InputError, suggest

Shapes = Mapping[str, Sequence[int]]
Kind = Literal["switch", "whole", "number", "list", "pairs", "shapes", "other"]
_Function = TypeVar("_Function", bound=Callable[..., object])

_KINDS: dict[Any, Kind] = {bool: "switch", int: "whole", float: "number", Shapes: "shapes"}
_KINDS |= {abc.Sequence: "list", abc.Mapping: "pairs"}
_WANTED: dict[Kind, tuple[Any, str]] = {
    "whole": (numbers.Integral, "a whole number"),
    "number": (numbers.Real, "a number"),
    "pairs": (Mapping, "a dictionary"),
    "shapes": (Mapping, "a dictionary"),
}


@dataclass(frozen=True)
class Declaration:
    """One option: its type, its flag and its checks."""

    name: str
    default: Any
    kind: Kind
    # Of the value, or of each item of a list or of pairs.
    choices: tuple[str, ...]
    # None where the command has no flag for it, or flags of another form.
    help: str | None = None
    # The spellings, if they are not just the name with hyphens.
    flags: tuple[str, ...] = ()
    metavar: str | None = None
    least: float | None = None
    # A value for messages to show.
    example: str = ""
    is_path: bool = False
    # From a value as users write it to its usual form. Raises ValueError.
    parse: Callable[[Any], Any] = lambda value: value
    # Whether a parsed value is valid.
    accepts: Callable[[Any], bool] = lambda value: True

    @property
    def flag(self) -> str:
        return self.flags[0] if self.flags else flag_of(self.name)

    def checked(self, value: Any) -> Any:
        """Return the value in its usual form. Raises InputError if it is invalid."""
        try:
            parsed = value if value is None else self.parse(value)
            if parsed is not None and not self.accepts(parsed):
                raise ValueError(value)
        except (ValueError, TypeError) as error:
            step = f"Write it like {self.example}."
            raise InputError(f"{self.flag} cannot be {value!r}", step) from error
        value = parsed
        if self.kind == "list":
            is_many = value is None or (isinstance(value, Iterable) and not isinstance(value, str))
            value = tuple(value or ()) if is_many else (value,)
        elif value is None and self.default in (None, {}):
            return None if self.default is None else {}
        wanted, words = _WANTED.get(self.kind, (object, "True or False"))
        if not isinstance(value, wanted) or (self.kind == "switch" and isinstance(value, str)):
            raise InputError(f"{self.name} cannot be {value!r}", f"Give {words}.")
        if self.least is not None and not value >= self.least:
            raise InputError(f"{self.flag} is {value}", f"Give {self.least} or more.")
        items = value.values() if self.kind == "pairs" else value
        for item in items if self.kind in ("list", "pairs") else [value]:
            if self.choices and item not in self.choices:
                what = f"the type in {self.flag}" if self.kind == "pairs" else self.flag
                raise InputError(f"{what} cannot be {item!r}", suggest(str(item), self.choices))
        return self._shapes(value) if self.kind == "shapes" else value

    def _shapes(self, given: Shapes) -> Shapes:
        with contextlib.suppress(TypeError):
            shapes = {name: tuple(map(operator.index, dims)) for name, dims in given.items()}
            if all(size >= 0 for dims in shapes.values() for size in dims):
                return shapes
        step = "Give each input's sizes, like {'images': (1, 3, 224, 224)}."
        raise InputError(f"{self.flag} cannot be {given!r}", step)


def option(default: Any, help: str | None = None, *flags: str, **more: Any) -> Any:
    """Return the dataclass field of an option. `more` sets the rest of its `Declaration`."""
    metadata = {"default": default, "help": help, "flags": flags, **more}
    if default == {}:
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def _declaration(field: dataclasses.Field[Any]) -> Declaration:
    """Return a field's option. Its type, less any `| None`, gives the kind and the choices."""
    kind: Any = get_args(field.type)[0] if get_args(field.type)[1:] == (NoneType,) else field.type
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    kind = _KINDS.get(kind) or _KINDS.get(get_origin(kind), "other")
    return Declaration(field.name, **{"kind": kind, "choices": choices, **field.metadata})


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Group:
    """Options that belong together. Each subclass is a dataclass, and checks them when made."""

    # By name, with those of its bases.
    declared: ClassVar[dict[str, Declaration]]

    def __init_subclass__(cls, kw_only: bool = True) -> None:
        fields = dataclasses.fields(dataclass(frozen=True, kw_only=kw_only)(cls))  # type: ignore[arg-type]
        cls.declared = {field.name: _declaration(field) for field in fields if field.metadata}

    def __post_init__(self) -> None:
        for name, declared in self.declared.items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))

    @classmethod
    def require_known(cls, keywords: Iterable[str]) -> None:
        for name in keywords:
            if name not in cls.declared:
                raise InputError(f"the option cannot be {name!r}", suggest(name, cls.declared))

    @classmethod
    def part_of(cls, other: "Group") -> Self:
        """Return this group's options, taken from a larger group."""
        return cls(**{name: getattr(other, name) for name in cls.declared})


def takes_options(group: type[Group]) -> Callable[[_Function], _Function]:
    """Show the group's options in place of a function's `**options`, for help() and editors."""
    keywords = [
        each.replace(kind=each.KEYWORD_ONLY, default=group.declared[name].default)
        for name, each in inspect.signature(group).parameters.items()
    ]

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords])
        return function

    return decorate


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
