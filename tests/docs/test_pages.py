"""The manual names only what exists."""

import re
import shutil
from pathlib import Path

import pytest

import castguard
from benchmarks import pages
from castguard.base.formats.plan import Decision, Plan, QuantSpec
from castguard.base.formats.report import Check, Report
from castguard.base.formats.target import Speed
from castguard.base.options import DEFAULT_MAX_ERROR
from castguard.base.schemes import QUANTIZED_MAX_ERROR, Reason
from docs import tables

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), ROOT / "models/README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """GitHub's anchor for each heading."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link)] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("library", castguard.__all__),
        (
            "formats",
            [
                name
                for kind in (Report, Check, Speed, Plan, Decision, QuantSpec)
                for name in kind.model_fields
            ],
        ),
        ("architecture", [path.parent.name for path in ROOT.glob("castguard/*/__init__.py")]),
    ],
)
def test_a_page_covers_its_subject(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", tables.blocks(), ids=lambda page: page.name)
def test_the_generated_tables_are_current(page, tmp_path):
    pages.write(copy := Path(shutil.copy(page, tmp_path)), tables.blocks()[page])
    assert copy.read_text() == page.read_text(), "Run `python -m docs.tables`."


def test_the_default_budgets_are_those_of_the_code():
    table = (ROOT / "docs/verdict.md").read_text().split("| The graph |")[1].split("\n\n")[0]
    limits = [float(cell) for cell in re.findall(r"\| ([\d.e-]*\d) \|", table)]
    assert limits == [QUANTIZED_MAX_ERROR, DEFAULT_MAX_ERROR["bf16"], DEFAULT_MAX_ERROR["fp16"]]


def test_the_conditions_are_of_reasons_that_exist():
    table = (ROOT / "docs/rules.md").read_text().split("| Reason | When |")[1].split("\n\n")[0]
    cells = re.findall(r"^\| ([a-z][^|]*) \|", table, re.MULTILINE)
    assert cells and {reason for cell in cells for reason in cell.split(", ")} <= set(Reason)


def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.toml))`", (ROOT / "docs/architecture.md").read_text())
    homes = ROOT, ROOT / "castguard", ROOT / "castguard/planning"
    assert paths and [p for p in paths if not any((home / p).exists() for home in homes)] == []
