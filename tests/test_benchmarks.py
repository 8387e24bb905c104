"""The benchmarks' kept rows, and the pages that are written from them."""

import shutil
import sys
from pathlib import Path

import pytest

from benchmarks import pages
from benchmarks.__main__ import publish
from benchmarks.bench import Bench
from benchmarks.usage import usage_of

PAGE = "a\n<!-- figures: x -->\nold\n<!-- end -->\nb\n<!-- figures: y -->\nstays\n<!-- end -->\n"


def test_only_the_named_block_is_replaced(tmp_path):
    (page := tmp_path / "page.md").write_text(PAGE)
    for _ in range(2):
        pages.write(page, {"x": pages.markdown([["h"], ["\\1|\nz"]])})
        assert page.read_text() == PAGE.replace("old", "\n| h |\n| --- |\n| \\1\\| z |\n")


def test_a_block_without_its_end_swallows_no_prose(tmp_path):
    (page := tmp_path / "page.md").write_text(text := PAGE.replace("<!-- end -->\n", "", 1))
    assert pages.write(page, {"x": "new"}) == ["x"]
    assert page.read_text() == text


def test_pages_show_the_kept_rows_and_no_others(tmp_path):
    bench, docs, readme = Bench(tmp_path / "kept"), tmp_path / "docs.md", tmp_path / "README.md"
    shutil.copy(Path(__file__).parents[1] / "docs/benchmarks.md", docs)
    readme.write_text(PAGE.replace("x", "time"))
    times = {"minilm.default": 1, "minilm.autocast": 8, "vit.default": 4, "vit.autocast": 2}
    for name, seconds in (times | {"detr.default": 9}).items():
        row = {"status": 0, "seconds": seconds, "cpu_seconds": 1, "peak_bytes": 1e9}
        bench.keep("time", tuple(name.split(".")), lambda _, row=row: row)
    assert bench.keep("time", ("vit", "default"), pytest.fail)["seconds"] == 4
    publish(bench, docs, readme)
    table = docs.read_text().split("<!-- figures: time -->")[1].split("<!-- end -->")[0]
    assert "| detr | 9.0 s, 1.0 s, 1.00 GB | not run |" in table
    assert "piper" not in table and "simulate" not in table
    assert "| 2 of 26 | 0.50 | 1.00 | 1.00 | vit |" in docs.read_text()
    assert "0.50 and 1.00" in readme.read_text() and "stays" in readme.read_text()


@pytest.mark.parametrize(("writes", "failure"), [(True, None), (False, "fails")])
def test_status_1_is_timed_only_with_a_result(tmp_path, writes, failure):
    if writes:
        (tmp_path / "report.json").touch()
    command = [sys.executable, "-c", "raise SystemExit(1)"]
    usage = usage_of(command, tmp_path / "log", 60, tmp_path / "report.json")
    assert (usage["status"], usage.get("failure")) == (1, failure)
