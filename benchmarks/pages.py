"""Write figures into a page, between `<!-- figures: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks.bench import Table

_BLOCK = re.compile(
    r"^(<!-- figures: (\S+) -->\n)(?:(?!<!-- figures: ).)*?^<!-- end -->", re.M | re.S
)


def markdown(table: Table) -> str:
    header, *rows = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def write(page: Path, blocks: Mapping[str, str]) -> list[str]:
    """Replace the named blocks, and nothing else. Returns the names that the page lacks."""
    text = page.read_text(encoding="utf-8")

    def filled(match: re.Match[str]) -> str:
        if match[2] not in blocks:
            return match[0]
        return f"{match[1]}\n{blocks[match[2]]}\n\n<!-- end -->"

    page.write_text(_BLOCK.sub(filled, text), encoding="utf-8")
    return sorted(blocks.keys() - {match[2] for match in _BLOCK.finditer(text)})
