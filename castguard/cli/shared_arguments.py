"""Groups of flags that several commands take. Nothing heavy is imported here."""

import argparse
import re
from typing import Any

from castguard.options import BACKENDS, DEFAULTS

_SHAPE = re.compile(r"""\s*(?:'([^']+)'|"([^"]+)"|([^,]+)):(\d+(?:x\d+)*|scalar)\s*(?:,|$)""")


def add_budget(group: Any) -> None:
    def criterion(flag: str, value: str, text: str) -> None:
        group.add_argument(
            flag, action="append", default=[], metavar=f"[OUTPUT=]{value}", help=text
        )

    criterion(
        "--max-error",
        "E",
        "relative L2 error (default: 1e-2 for fp16, 5e-2 for bf16, 0.1 quantized)",
    )
    criterion("--rtol", "R", "relative tolerance of each element")
    criterion("--atol", "A", "absolute tolerance of each element")
    criterion("--min-cosine", "C", "least cosine similarity along the last axis")
    criterion(
        "--top-k", "K[:SHARE]", "agreement on the K largest along the last axis (default: 1.0)"
    )
    criterion(
        "--criterion", "FILE.py:FUNCTION", "FUNCTION(reference, candidate) returns True to pass"
    )
    group.add_argument(
        "--validation", metavar="DATA", help="more data for the verdict, unseen by the plan"
    )
    group.add_argument("--batch-size", type=int, metavar="N", help="feed N rows at a time")
    group.add_argument("--seed", type=int, metavar="N", help="for the random inputs (default: 0)")


def add_backends(group: Any) -> None:
    """For a parser whose `argument_default` is SUPPRESS. Each lands in a field of Options."""
    group.add_argument(
        "--backend",
        dest="backends",
        action="append",
        choices=BACKENDS,
        help="repeatable; simulate always runs (default: also whichever TensorRT is installed)",
    )
    add_engine_settings(group)


def add_engine_settings(group: Any) -> None:
    def shapes(*flags: str, text: str) -> None:
        group.add_argument(*flags, action=_MergeShapes, metavar="NAME:1x3x224x224", help=text)

    shapes("--shape", "--shapes", text="the one shape that an input will have")
    shapes("--min-shapes", "--minShapes", text="the least of a profile (default: from the data)")
    shapes("--opt-shapes", "--optShapes", text="the shapes that an engine is tuned for")
    shapes("--max-shapes", "--maxShapes", text="the greatest of a profile")
    group.add_argument(
        "--plugin",
        dest="plugins",
        action="append",
        metavar="LIBRARY",
        help="a TensorRT plugin library",
    )
    group.add_argument(
        "--tf32", action="store_true", help="let a GPU use TF32 for FP32 layers (default: off)"
    )
    group.add_argument(
        "--backend-timeout",
        type=float,
        metavar="SECONDS",
        help=f"for one build or one run (default: {DEFAULTS.backend_timeout:g})",
    )
    group.add_argument("--dla-core", type=int, metavar="N", help="default: 0")
    group.add_argument(
        "--gpu-fallback",
        action=argparse.BooleanOptionalAction,
        help="let layers leave the DLA (default: where the target allows it)",
    )


class _MergeShapes(argparse.Action):
    """trtexec's syntax. A name may hold colons, and commas too if it is quoted."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        text: Any,
        _: Any = None,
    ) -> None:
        shapes, position = dict(getattr(namespace, self.dest, None) or {}), 0
        while position < len(text) or not position:
            if not (match := _SHAPE.match(text, position)):
                raise argparse.ArgumentError(
                    self, f"cannot read {text!r}. Write it like images:1x3x224x224,mask:1x224."
                )
            name, position = match[1] or match[2] or match[3], match.end()
            shapes[name] = tuple(map(int, re.findall(r"\d+", match[4])))
        setattr(namespace, self.dest, shapes)
