"""Read and write a bundle: a folder of engines with their manifest and report."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from castguard.base.errors import InputError
from castguard.base.files import StagedFolder, checksum
from castguard.base.formats.bundle import BuildReport, EngineReport, EngineRow, FileRow, Manifest
from castguard.base.formats.record import load_document
from castguard.base.formats.report import load_report
from castguard.base.options import Builder, Options

MANIFEST, REPORT = "manifest.json", "report.json"
_BUILD_AGAIN = "Copy or build the bundle again."


@dataclass(frozen=True)
class Bundle:
    """A bundle. From `build`, its `report` is whole, and `kept` has the bundle that it replaced."""

    path: Path
    manifest: Manifest
    report: BuildReport
    kept: Path | None = None

    @property
    def engines(self) -> dict[str, Path]:
        """Each engine's file by its name, in the order of the models."""
        return {row.name: self.path / row.file for row in self.manifest.engines}


def read_bundle(path: str | os.PathLike[str], builder: Builder | None = None) -> Bundle:
    """Open a bundle and verify its checksums. With `builder`, refuse the other one's engines."""
    folder = Path(path)
    manifest = load_document(folder / MANIFEST, Manifest)
    if builder not in (None, manifest.builder):
        cause = f"{manifest.builder} built {folder}, and its engines do not load in {builder}"
        raise InputError(cause, f"Build it again with --builder {builder}.")
    for name in dict.fromkeys([REPORT, *(row.file for row in manifest.engines), *manifest.files]):
        if name not in manifest.files or Path(name).name != name:
            raise InputError(f"the manifest of {folder} does not cover {name!r}", _BUILD_AGAIN)
        if not (folder / name).is_file():
            raise InputError(f"the bundle {folder} lacks {name!r}", _BUILD_AGAIN)
        if _file_row(folder / name) != manifest.files[name]:
            raise InputError(f"{folder / name} does not match its checksum", _BUILD_AGAIN)
    return Bundle(folder, manifest, load_document(folder / REPORT, BuildReport))


class BundleWriter(StagedFolder):
    """Write engines to `engine_path`, then `publish`. Leaving without that changes nothing."""

    is_swapped = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(Path(path), of=Path(path).resolve())
        self.require_free(self._earlier_files(), ())

    @staticmethod
    def safe_name(name: str) -> str:
        return re.sub(r"^\W|[^\w.-]", "_", name)

    def engine_path(self, name: str) -> Path:
        return self.staging / f"{self.safe_name(name)}.engine"

    def publish(
        self,
        engines: Sequence[tuple[EngineRow, EngineReport]],
        options: Options,
        builder_version: str,
    ) -> Bundle:
        report = BuildReport(engines=[each for _, each in engines])
        shipped = BuildReport(engines=[each.without_the_data() for each in report.engines])
        (self.staging / REPORT).write_text(shipped.model_dump_json(indent=1), "utf-8")
        names = [*(row.file for row, _ in engines), REPORT]
        manifest = Manifest(
            builder=options.builder,
            builder_version=builder_version,
            castguard_version=metadata.version("castguard"),
            target=options.target,
            plugins=[Path(plugin).name for plugin in options.plugins],
            engines=[row for row, _ in engines],
            files={name: _file_row(self.staging / name) for name in names},
        )
        (self.staging / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
        self.keep(earlier := self._earlier_files())
        self.replace_files(earlier, self.staged())
        return Bundle(self.path, manifest, report, self.kept)

    def _earlier_files(self) -> list[str]:
        """Return the files of the bundle that is there. Raises InputError if it has to stay."""
        step = "Choose a new or empty folder with -o."
        if Path.cwd().is_relative_to(self.path.resolve()):
            raise InputError("a bundle cannot replace the working folder", step)
        if self.path.exists() and _belongs_to_a_run(self.path):
            raise InputError(f"`castguard run` wrote {self.path}, and will replace it again", step)
        try:
            earlier = load_document(self.path / MANIFEST, Manifest)
        except InputError:
            return []
        return [MANIFEST, *earlier.files]


def _belongs_to_a_run(bundle: Path) -> bool:
    try:
        return f"{bundle.name}/{MANIFEST}" in load_report(bundle.parent / REPORT).files
    except InputError:
        return False


def _file_row(path: Path) -> FileRow:
    return FileRow(bytes=path.stat().st_size, sha256=checksum(path))
