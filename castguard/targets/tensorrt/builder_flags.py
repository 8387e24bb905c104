"""Spell `BuilderOptions` for TensorRT's API, trtexec, Polygraphy and castguard."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from castguard.base.options import BuilderOptions, FilePath


def configure(config: Any, trt: Any, options: BuilderOptions) -> None:
    """Set up an `IBuilderConfig`."""
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if (size := _workspace_bytes(options)) is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, size)


def trtexec_flags(options: BuilderOptions) -> Iterator[str]:
    if not options.tf32:
        yield "--noTF32"
    if (size := _workspace_bytes(options)) is not None:
        yield f"--memPoolSize=workspace:{size / 2**20:.12g}"
    for path in options.plugins:
        yield f"--{'dynamic' if lists_its_plugins(path) else 'static'}Plugins={path}"


def castguard_flags(options: BuilderOptions) -> Iterator[str]:
    if options.tf32:
        yield "--tf32"
    if options.workspace_size is not None:
        yield f"--workspace-size={float(options.workspace_size):.12g}"
    yield from (f"--plugin={path}" for path in options.plugins)
    if options.dla_core:
        yield f"--dla-core={options.dla_core}"
    if options.gpu_fallback is not None:
        yield "--gpu-fallback" if options.gpu_fallback else "--no-gpu-fallback"


def polygraphy_flags(options: BuilderOptions, builder: str) -> Iterator[str]:
    if builder == "tensorrt-rtx":
        script = Path(__file__).with_name("polygraphy_rtx.py")
        function = "with_tf32" if options.tf32 else "without_tf32"
        yield from ("--trt-config-postprocess-script", f"{script}:{function}")
    if options.tf32:
        yield "--tf32"
    if (size := _workspace_bytes(options)) is not None:
        yield from ("--pool-limit", f"workspace:{size}")
    if options.plugins:
        yield from ("--plugins", *map(str, options.plugins))


def lists_its_plugins(library: FilePath) -> bool:
    """Whether it has the entry point of a newer library. An older one registers as it loads."""
    return bool(re.search(rb"get(?:Plugin)?Creators\0", Path(library).read_bytes()))


def _workspace_bytes(options: BuilderOptions) -> int | None:
    return None if options.workspace_size is None else int(float(options.workspace_size) * 2**20)
