"""Open the versioned JSON files that castguard writes."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from castguard.base.errors import InputError
from castguard.base.files import require_file
from castguard.base.text import one_line

Document = TypeVar("Document", bound=BaseModel)


def load_document(path: Path, kind: type[Document], noun: str, newest_version: int) -> Document:
    """Open the file as the format `castguard-NOUN`. Raises InputError if it is not, or newer."""
    require_file(path, noun)
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.get("format") != f"castguard-{noun}":
            raise ValueError(f'its "format" is not "castguard-{noun}"')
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
