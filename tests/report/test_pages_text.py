"""Markdown, JUnit XML, and the flags that write them."""

import math
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt
from pages_documents import HOSTILE, NAME, SHOWN, filled, large_report, stored_report
from rich.console import Console

from castguard.base.formats.audit import CheckReport, ScanReport
from castguard.base.formats.plan import Decision, QuantSpec
from castguard.base.formats.report import Check, GuardRow, Report, Stage
from castguard.base.formats.target import Dla
from castguard.commands.cli.main import main
from castguard.report.html import HEIGHT, chart_of, render_html
from castguard.report.short_form import render_junit, render_markdown
from castguard.report.terminal import print_view
from castguard.report.view import Marked, Point, Trend
from graphs import model_of, rows

KINDS = [Report, ScanReport, CheckReport]


class Rendered(HTMLParser):
    """Markdown as GitHub's dialect renders it."""

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(MarkdownIt().enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_stays_text_in_markdown(kind):
    markdown = render_markdown(filled(kind))
    page = Rendered(markdown)
    assert page.tags <= {
        "h2",
        "h3",
        "p",
        "ul",
        "li",
        "strong",
        "code",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    # No pipe cut a cell short.
    whole = page.text.count(SHOWN)
    assert whole > 5 and page.text.count(NAME) == whole + page.text.count(repr(HOSTILE)[:-1])
    assert "@f" not in markdown and "www.g" not in markdown


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_stays_text_in_junit(kind):
    root = ElementTree.fromstring(render_junit(filled(kind)).encode())
    assert root.find(".//testcase[@name='verdict']/failure").get("message") == SHOWN
    assert int(root.get("tests")) == len(root.findall(".//testcase"))
    assert int(root.get("failures")) == len(root.findall(".//failure"))


def test_junit_skips_an_unavailable_backend_and_ignores_a_miss_that_a_later_pass_repaired():
    report = stored_report()
    report.stages[0].checks = [Check(backend="simulate", status="failed")]
    report.stages[-1].checks.append(
        Check(backend="tensorrt", status="unavailable", detail="no GPU")
    )
    root = ElementTree.fromstring(render_junit(report).encode())
    assert root.get("failures") == "0" and root.find(".//skipped").get("message") == "no GPU"


def test_a_failed_pass_shows_no_earlier_graph_as_the_result():
    report = stored_report()
    report.stages.append(Stage(name="mine", failure="it broke"))
    report.passed, report.output = False, None
    markdown = render_markdown(report)
    assert "it broke" in markdown and "as shipped" not in markdown and "Error: " not in markdown


def test_markdown_fits_a_comment_however_large_the_model():
    report = large_report(2000)
    report.warnings = ["<" * 5000] * 500
    report.guards = filled(list[GuardRow], rows=500)
    report.dla = filled(Dla, rows=30)
    markdown = render_markdown(report)
    assert len(markdown) < 65536 and "And 480 more" in markdown


def test_dla_placement_is_called_a_prediction_and_shows_both_plans():
    report = stored_report()
    report.dla = filled(Dla)
    report.dla.without_policy.loadables = 7
    markdown = render_markdown(report)
    assert "DLA placement (prediction)" in markdown and "| Loadables | 1 | 7 |" in markdown


def test_a_trend_places_missing_and_infinite_values():
    points = [Point("", value, "", Marked("")) for value in (1e-3, None, 1e-2, 1.0, math.inf)]
    chart = chart_of(Trend("Error", points, 1e-3, ""))
    first, missing, *rising = (y for _, y, _ in chart.dots)
    assert HEIGHT > missing > first == chart.baseline_y > rising[0] > rising[1] > rising[2] > 0
    assert chart.is_logarithmic and chart.line.count("M") == 2


@pytest.mark.parametrize("command", ["run", "scan", "check"])
def test_a_node_s_name_is_text_in_every_output(workspace, capsys, command):
    text = "(float[N,32] x) => (float[N,32] y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }"
    model = model_of(text)
    model.graph.node[0].name = NAME
    onnx.save(model, "model.onnx")
    np.savez("calib.npz", x=rows(scale=1e6))
    flags = {
        "run": ["--converter", "builtin", "--backend", "simulate"],
        "check": ["model.onnx", "--backend", "simulate"],
    }
    files = ["-o", "out", "--markdown", "new/s.md", "--junit", "j.xml"]
    status = main([command, "model.onnx", *flags.get(command, []), "--calib", "calib.npz", *files])
    assert status == (command != "run")
    page, markdown, junit = (
        Path(name).read_text("utf-8") for name in ("out/report.html", "new/s.md", "j.xml")
    )
    assert NAME not in page + markdown + junit
    assert "&lt;/script&gt;&lt;b&gt;" in page and NAME in Rendered(markdown).text
    assert NAME in "".join(ElementTree.fromstring(junit.encode()).itertext())
    assert NAME in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--markdown", "."], "is a folder"),
        (["--markdown", "model.onnx/s.md"], "lies under the file"),
        (["--junit", "calib.npz"], "cannot write a .npz"),
        (["--junit", "out"], "another argument"),
        (["--junit", "same", "--markdown", "./same"], "another argument"),
    ],
)
def test_a_bad_destination_is_refused_before_the_work(cli, flags, expected):
    status, _, err = cli(*flags)
    assert status == 2 and expected in err and not Path("out").exists()


def test_the_first_release_s_report_renders_in_every_form():
    for render in (render_html, render_markdown, render_junit):
        assert "relative error 0.0011" in render(stored_report())


@pytest.mark.parametrize(
    ("kind", "field"),
    [(Report, "cache_advice"), (Report, "build_command"), (CheckReport, "holds")],
)
def test_a_summary_line_appears_in_every_form(kind, field, capsys):
    report = filled(kind)
    setattr(report, field, "one wording")
    print_view(report, Console())
    forms = [render(report) for render in (render_html, render_markdown, render_junit)]
    assert all(text.count("one wording") == 1 for text in (capsys.readouterr().out, *forms))


def test_the_terminal_shortens_a_list_that_the_page_has_whole(capsys):
    report = filled(ScanReport, rows=25)
    print_view(report, Console())
    printed = capsys.readouterr().out
    assert printed.count("\nFault ") == 20 and "and 5 more" in printed
    assert "and 5 more" not in render_html(report)


def test_the_page_shows_each_node_s_scheme():
    report, spec = stored_report(), QuantSpec.of("int8", np.ones(1))
    report.plan.nodes = {
        "a": Decision(op="MatMul", type="fp16", accumulator="fp32", reason="allowed"),
        "b": Decision(op="MatMul", type="fp16", quantized={1: spec}, reason="allowed"),
    }
    page = render_html(report)
    assert "fp16, fp32 accumulator" in page and "fp16, int8 operand 1" in page
