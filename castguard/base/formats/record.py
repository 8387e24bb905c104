"""The base of every row in a stored document, and how such a document is opened."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from castguard.base.errors import InputError
from castguard.base.files import require_file
from castguard.base.text import one_line

Number = int | float
Document = TypeVar("Document", bound=BaseModel)


class Record(BaseModel):
    # JSON has no infinity, so it is written as the string "Infinity".
    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)


def load_document(path: Path, kind: type[Document]) -> Document:
    """Open the file as a `kind`. Raises InputError if it has another format, or a newer one."""
    name, newest_version = (kind.model_fields[key].default for key in ("format", "format_version"))
    noun = name.removeprefix("castguard-")
    require_file(path, noun)
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.get("format") != name:
            raise ValueError(f'its "format" is not "{name}"')
        version = content.get("format_version")
        if isinstance(version, int) and version > newest_version:
            cause = f"the {noun} {path} has format {version}; this castguard reads {newest_version}"
            raise InputError(cause, "Upgrade castguard.")
        return kind.model_validate(content)
    except (ValueError, RecursionError) as error:
        problem = "it nests too deeply" if isinstance(error, RecursionError) else str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            problem = ": ".join([*map(str, first["loc"]), first["msg"]])
        cause = f"{path} is not a castguard {noun} ({one_line(problem)})"
        raise InputError(cause, f"Use a {noun} that castguard wrote.") from error
