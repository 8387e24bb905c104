"""The ranges of an engine's inputs. The builder's process imports this, so it stays light."""

from typing import NamedTuple

Dims = tuple[int, ...]


class ShapeRange(NamedTuple):
    min: Dims
    opt: Dims
    max: Dims

    @classmethod
    def only(cls, dims: Dims) -> "ShapeRange":
        return cls(dims, dims, dims)

    def joined(self, other: "ShapeRange") -> "ShapeRange":
        if len(other.opt) != len(self.opt):
            return self
        low, high = map(min, self.min, other.min), map(max, self.max, other.max)
        return ShapeRange(tuple(low), self.opt, tuple(high))


class Profile(NamedTuple):
    """An optimization profile. `values` is for the inputs that may be shape tensors."""

    shapes: dict[str, ShapeRange]
    values: dict[str, ShapeRange]

    def joined(self, other: "Profile") -> "Profile":
        shapes, values = (
            theirs | {name: span.joined(theirs.get(name, span)) for name, span in ours.items()}
            for ours, theirs in zip(self, other, strict=True)
        )
        return Profile(shapes, values)

    def pinned(self) -> "Profile":
        """Return the profile that takes only the opt shapes."""
        return Profile(*({n: ShapeRange.only(s.opt) for n, s in part.items()} for part in self))
