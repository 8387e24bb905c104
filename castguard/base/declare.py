"""How an option is declared. Its flag, keyword, nightly key and checks all follow from that."""

import collections.abc as abc
import dataclasses
import inspect
import numbers
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Self, TypeVar, Union, get_args, get_origin

from castguard.base.errors import InputError, suggest

Shapes = Mapping[str, Sequence[int]]
Kind = Literal["switch", "whole", "number", "list", "pairs", "shapes", "other"]
_Function = TypeVar("_Function", bound=Callable[..., object])

_KINDS: dict[Any, Kind] = {bool: "switch", int: "whole", float: "number", Shapes: "shapes"}
_KINDS |= {abc.Sequence: "list", abc.Mapping: "pairs"}
_WANTED: dict[Kind, tuple[type, str]] = {
    "whole": (numbers.Integral, "a whole number"),
    "number": (numbers.Real, "a number"),
    "pairs": (Mapping, "a dictionary"),
    "shapes": (Mapping, "a dictionary"),
}


class Usage(NamedTuple):
    """What a run consists of, to tell which options have no effect in it."""

    options: Any
    passes: Collection[str]
    # With the target's builders, whose commands are printed even where none is installed.
    backends: Collection[str]
    has_data: bool
    has_steps: bool = False


@dataclass(frozen=True)
class Declaration:
    """One option: its type, its flag, its checks and who reads it."""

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
    # The passes that read it, where nothing else does.
    read_by: tuple[str, ...] = ()
    # Says when it has no effect in a run, in words such as "without --state".
    idle: Callable[[Usage], str | None] = lambda usage: None

    @property
    def flag(self) -> str:
        return self.flags[0] if self.flags else flag_of(self.name)

    def checked(self, value: Any) -> Any:
        """Return the value in its usual form. Raises InputError if it is invalid."""
        try:
            value = value if value is None else self.parse(value)
        except (ValueError, TypeError) as error:
            step = f"Write it like {self.example}."
            raise InputError(f"{self.flag} cannot be {value!r}", step) from error
        if self.kind == "list":
            is_many = value is None or (isinstance(value, Iterable) and not isinstance(value, str))
            value = tuple(value or ()) if is_many else (value,)
        elif value is None and self.default in (None, {}):
            return None if self.default is None else {}
        wanted, words = _WANTED.get(self.kind, (object, "True or False"))
        if not isinstance(value, wanted) or (self.kind == "switch" and isinstance(value, str)):
            raise InputError(f"{self.name} cannot be {value!r}", f"Give {words}.")
        given: Any = value
        if self.least is not None and not given >= self.least:
            raise InputError(f"{self.flag} is {given}", f"Give {self.least} or more.")
        if self.kind == "pairs":
            self._require_choices(given.values(), f"the type in {self.flag}")
        else:
            self._require_choices(given if self.kind == "list" else [given], self.flag)
        return self._shapes(given) if self.kind == "shapes" else given

    def _require_choices(self, values: Iterable[Any], what: str) -> None:
        for value in values:
            if self.choices and value not in self.choices:
                raise InputError(f"{what} cannot be {value!r}", suggest(str(value), self.choices))

    def _shapes(self, given: Shapes) -> Shapes:
        try:
            shapes = {name: tuple(map(operator.index, dims)) for name, dims in given.items()}
        except TypeError:
            shapes = None
        if shapes is None or any(size < 0 for dims in shapes.values() for size in dims):
            step = "Give each input's sizes, like {'images': (1, 3, 224, 224)}."
            raise InputError(f"{self.flag} cannot be {given!r}", step)
        return shapes


def option(default: Any, help: str | None = None, *flags: str, **more: Any) -> Any:
    """Return the dataclass field of an option. `more` sets the rest of its `Declaration`."""
    metadata = {"option": {"default": default, "help": help, "flags": flags, **more}}
    if default == {}:
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def declarations(group: Any) -> dict[str, Declaration]:
    """Return the options of a group, with those of its bases."""
    found = {}
    for field in dataclasses.fields(group):
        if "option" in field.metadata:
            kind: Any = field.type
            if get_origin(kind) in (UnionType, Union) and get_args(kind)[1:] == (NoneType,):
                kind = get_args(kind)[0]
            choices = get_args(kind) if get_origin(kind) is Literal else ()
            kind = _KINDS.get(kind) or _KINDS.get(get_origin(kind), "other")
            given = {"kind": kind, "choices": choices, **field.metadata["option"]}
            found[field.name] = Declaration(field.name, **given)
    return found


@dataclass(frozen=True)
class Group:
    """Options that belong together. They are checked when it is made."""

    def __post_init__(self) -> None:
        for name, declared in declarations(type(self)).items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))

    @classmethod
    def require_known(cls, keywords: Iterable[str]) -> None:
        known = declarations(cls)
        for name in keywords:
            if name not in known:
                raise InputError(f"the option cannot be {name!r}", suggest(name, known))

    @classmethod
    def part_of(cls, other: "Group") -> Self:
        """Return this group's options, taken from a larger group."""
        return cls(**{name: getattr(other, name) for name in declarations(cls)})


def takes_options(group: type[Group]) -> Callable[[_Function], _Function]:
    """Show the group's options in place of a function's `**options`, for help() and editors."""
    declared = declarations(group)
    keywords = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=declared[field.name].default,
            annotation=field.type,
        )
        for field in dataclasses.fields(group)
    ]

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords])
        return function

    return decorate


def idle_options(usage: Usage, read_anyway: Collection[str]) -> Iterable[str]:
    """Yield a warning for each option that was given, and that nothing in this run reads."""
    for name, declared in declarations(type(usage.options)).items():
        reason, value = declared.idle(usage), getattr(usage.options, name)
        if declared.read_by and not any(each in usage.passes for each in declared.read_by):
            reason = f"without the pass {declared.read_by[0]!r}"
        if reason and name not in read_anyway and value is not False and value != declared.default:
            yield f"{declared.flag} has no effect {reason}."


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
