"""Start the backends of a run."""

from dataclasses import dataclass, field
from pathlib import Path

from castguard.backends.base import Backend, Unavailable
from castguard.backends.simulate import Simulate
from castguard.backends.tensorrt import TensorRT
from castguard.errors import InputError
from castguard.options import Options


@dataclass
class Backends:
    started: list[Backend] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    # Those that were not asked for by name and could not start, with the reason.
    unavailable: dict[str, str] = field(default_factory=dict)


def start_backends(options: Options, scratch: Path) -> Backends:
    """`simulate` always runs. With no names, so does whichever TensorRT can start."""
    backends, names = Backends(), options.backends
    builders = [TensorRT(scratch, rtx=False), TensorRT(scratch, rtx=True)]
    for backend in (Simulate(), *(builder for builder in builders if builder.name in names)):
        try:
            backends.versions[backend.name] = backend.start()
        except Unavailable as error:
            raise InputError(
                f"the backend {backend.name} cannot start: {error}", error.remedy
            ) from error
        backends.started.append(backend)
    installed = [builder for builder in builders if builder.is_installed]
    for builder in () if names else installed or builders[:1]:
        try:
            backends.versions[builder.name] = builder.start()
        except Unavailable as error:
            backends.unavailable[builder.name] = f"{error}. {error.remedy}"
        else:
            backends.started.append(builder)
            break
    return backends
