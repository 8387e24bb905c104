"""Each stored format, as a release wrote it, opens with nothing lost."""

import contextlib
import json
import sqlite3
import tomllib
from pathlib import Path

import pytest

import castguard
from castguard.base.formats.migration import Migration
from castguard.base.formats.nightly import Nightly
from castguard.base.formats.plan import load_plan
from castguard.commands.cli.main import main
from castguard.commands.nightly.config import load_config
from castguard.commands.nightly.history import open_history

HERE = Path(__file__).parent
OPENERS = {
    "report-1.json": castguard.load_report,
    "report-1-speed.json": castguard.load_report,
    "plan-1.json": load_plan,
    "plan-3.json": load_plan,
    "check-1.json": castguard.load_check,
    "scan-1.json": castguard.load_scan,
    "bundle-1/manifest.json": lambda path: castguard.read_bundle(path.parent).manifest,
    "bundle-1/report.json": lambda path: castguard.read_bundle(path.parent).report,
    "nightly-1.json": lambda path: Nightly.model_validate_json(path.read_bytes()),
    "migration-1.json": lambda path: Migration.model_validate_json(path.read_bytes()),
}


@pytest.mark.parametrize("name", OPENERS)
def test_a_document_opens_whole(name):
    written_again = OPENERS[name](HERE / name).model_dump_json(exclude_unset=True)
    assert json.loads(written_again) == json.loads((HERE / name).read_bytes())


def test_a_plan_of_version_2_moves_its_accumulators_into_the_decisions(tmp_path):
    stored, report = (json.loads((HERE / n).read_bytes()) for n in ("plan-2.json", "report-1.json"))
    (tmp_path / "report.json").write_text(json.dumps(report | {"plan": stored}))
    plans = load_plan(HERE / "plan-2.json"), castguard.load_report(tmp_path / "report.json").plan
    assert stored.pop("wide_sums") == plans[0].wide_sums == ["dot"]
    stored["nodes"]["dot"]["accumulator"] = "fp32"
    for plan in plans:
        assert json.loads(plan.model_dump_json()) == stored | {"format_version": 3}


def test_the_config_opens_whole():
    stored = tomllib.loads((HERE / "config-1.toml").read_text())
    entries = load_config(HERE / "config-1.toml").entries
    assert entries.keys() == stored["models"].keys()
    for name, entry in entries.items():
        table = stored["defaults"] | stored["models"][name]
        assert entry.timeout == table.pop("timeout")
        for key, value in table.pop("regression").items():
            assert getattr(entry.tolerances, key) == value
        assert entry.settings == table


def test_the_history_opens_whole(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "history.sqlite")) as connection:
        connection.executescript((HERE / "history-1.sql").read_text())
        connection.row_factory = sqlite3.Row
        rows = [dict(row) for row in connection.execute("SELECT * FROM results")]
    assert len(rows) == 4
    with open_history(tmp_path) as history:
        for row in rows:
            opened = history.results(row["model"], 1, row["run"])[0].model_dump(exclude_unset=True)
            assert opened.keys() == row.keys() - {"id"}
            for key, value in opened.items():
                assert value == (
                    json.loads(row[key]) if isinstance(value, dict | list) else row[key]
                )


def test_doctor_prints_every_tool_and_key_that_it_did(capsys):
    """Nothing reads this format back, so today's output is compared with the stored one."""
    stored = json.loads((HERE / "doctor-1.json").read_bytes())
    assert main(["doctor", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    keys = [{(t["kind"], t["name"], *t) for t in each.pop("tools")} for each in (stored, printed)]
    assert keys[0] <= keys[1] and printed == stored
