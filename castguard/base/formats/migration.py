"""The report of `castguard migrate --json`."""

from typing import Literal

from pydantic import BaseModel


class BuildLines(BaseModel):
    line: int
    run: list[str]


class Leftover(BaseModel):
    line: int
    problem: str
    advice: str


class FileResult(BaseModel):
    path: str
    language: str
    status: Literal["unchanged", "would change", "changed", "left alone"]
    diff: str = ""
    builds: list[BuildLines] = []
    left: list[Leftover] = []


class Migration(BaseModel):
    format: Literal["castguard-migration"] = "castguard-migration"
    format_version: int = 1
    trt_version: str
    root: str
    files_read: int
    files: list[FileResult]
    # The folder with the files that lost pins, as they were.
    kept: str | None = None

    def count(self, status: str) -> int:
        return sum(file.status == status for file in self.files)

    @property
    def is_done(self) -> bool:
        return not any(file.left or file.status == "would change" for file in self.files)
