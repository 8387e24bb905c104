"""The page, in Chromium."""

import shutil

import pytest
from pages_documents import NAME, SHOWN, filled, large_report, stored_report

from castguard.base.formats.audit import CheckReport, ScanReport
from castguard.base.formats.nightly import Nightly
from castguard.base.formats.report import Report
from castguard.commands.nightly.view import nightly_view
from castguard.report.html import PAGE_ROWS, render_html

pytestmark = pytest.mark.needs("playwright")

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 180_000


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET, timeout=PATIENCE_MS)


@pytest.fixture
def show(browser, tmp_path):
    """Open a document. Any error, or any request for another file, fails the test."""
    faults, pages = [], []

    def open_page(document, **settings):
        (path := tmp_path / "report.html").write_text(render_html(document), "utf-8")
        pages.append(page := browser.new_page(**settings))
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type != "error" or faults.append(message.text))
        page.on("request", lambda sent: sent.url == path.as_uri() or faults.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def section(page, title):
    return page.locator("section", has=page.locator(f"h2:text-is('{title}')"))


def first_cells(table):
    return table.locator("tbody td:first-child").all_inner_texts()


@pytest.mark.parametrize("kind", [Report, ScanReport, CheckReport, Nightly])
def test_any_text_stays_text_and_a_phone_needs_no_sideways_scroll(show, kind):
    # Four rows, some of them nested, make both short tables and long ones, which the script draws.
    document = filled(kind, rows=4)
    if kind is Report:
        document.precision, document.stages[-1].failure = "fp16", None
    page = show(
        nightly_view(document) if kind is Nightly else document,
        viewport={"width": 360, "height": 700},
    )
    text = page.locator("body").inner_text()
    assert page.locator("b").count() == 0 and page.locator("h1").inner_text() == "Failed"
    assert text.count(SHOWN) > 10 and NAME in page.title()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_ten_thousand_nodes_are_searched_and_few_are_drawn(show):
    page = show(large_report(10_000))
    assert page.locator("*").count() < 2000
    table = section(page, "Decisions").locator(".table").last
    assert first_cells(table)[0] == "/block.7/MatMul"
    assert table.locator("output").inner_text() == f"1–{PAGE_ROWS} of 10,000"
    table.get_by_role("searchbox").fill("BLOCK.9999/ fits")
    assert first_cells(table) == ["/block.9999/MatMul"]
    table.get_by_label("Reason").select_option("too large")
    assert table.locator("output").inner_text() == "Nothing matches"
    # One tensor among thousands still gets pixels of its own.
    colours = page.locator("canvas").evaluate(
        "c => [0.25, 0.5].map(x => c.getContext('2d').getImageData(Math.ceil(c.width * x) - 3, 9, 7, 1).data.join())"
    )
    assert ["150,60,220,255" in each for each in colours] == [False, True]


def test_the_keyboard_reaches_the_heat_map_the_pages_and_the_order(show):
    page = show(large_report(100), color_scheme="dark")
    heat = section(page, "Error by tensor")
    assert heat.locator(".readout").inner_text().startswith("Worst: /block.50/MatMul_out: mismatch")
    heat.locator("canvas").focus()
    for key in ("ArrowLeft", "Enter"):
        page.keyboard.press(key)
    assert heat.locator("tr[aria-current] td").first.inner_text() == "/block.49/MatMul_out"
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert first_cells(heat)[0] == f"/block.{5 * PAGE_ROWS}/MatMul_out"
    heat.get_by_role("button", name="autocast, simulate").press("Enter")
    assert first_cells(heat)[:2] == ["/block.50/MatMul_out", "/block.8/MatMul_out"]


def test_a_range_that_overflows_comes_first_and_is_drawn_past_the_limit(show):
    rows = section(show(large_report(100)), "Ranges").locator("tbody tr")
    assert (
        "/block.50/MatMul_out" in rows.first.inner_text() and "overflows" in rows.first.inner_text()
    )

    def is_past_limit(row):
        values, inside = (row.locator(part).bounding_box() for part in (".values", ".inside"))
        return values["x"] + values["width"] > inside["x"] + inside["width"]

    assert is_past_limit(rows.first) and not is_past_limit(rows.nth(1))


def test_the_verdict_and_first_rows_need_no_script(show):
    report = stored_report()
    text = show(report, java_script_enabled=False).locator("body").inner_text()
    assert report.verdict in text and all(name in text for name in report.plan.nodes)
