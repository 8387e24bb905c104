"""Baselines, resuming and the history, with given outcomes in place of conversions."""

import contextlib
import math
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from castguard import InputError
from castguard.base.formats.nightly import JobOutcome, Measurement, Provenance
from castguard.commands.cli.main import main
from castguard.commands.nightly.config import load_config
from castguard.commands.nightly.history import open_history
from castguard.commands.nightly.job import JobResult
from castguard.commands.nightly.runner import NightlyRunner

HERE = Path(__file__).parents[1]
CONFIG = 'keep_runs = 2\noutput = "out"\n[defaults]\nmodel = "m.onnx"\n[models.a]\n[models.b]\n'


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.toml").write_text(CONFIG)


def outcome(error=1e-3, share=1.0, latency=None, status="passed", backend="simulate", **known):
    known = {"hashes": {"model": "a" * 64}, "versions": {"onnx": "1"}} | known
    return JobOutcome(
        status=status,
        detail="as given",
        precision="fp16",
        error=error,
        low_precision_share=share,
        backends={backend: Measurement(error=error, latency_ms=latency)},
        provenance=Provenance(**known),
    )


def night(answer, only=(), resume=True):
    """`answer` is the outcome of every model, or a function from a job to its outcome."""

    def execute(jobs):
        for job in jobs:
            yield job, JobResult(answer(job) if callable(answer) else answer, {"log.txt": b"log"})

    config = load_config(Path("c.toml"))
    with open_history(config.output) as history:
        return NightlyRunner(config, history, print).run(config.select(only), execute, resume)


def interrupted_at_b(job):
    if job.entry.name == "b":
        raise KeyboardInterrupt
    return outcome()


def query(sql):
    with contextlib.closing(sqlite3.connect("out/history.sqlite")) as connection, connection:
        return connection.execute(sql).fetchall()


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (outcome(error=1.2e-3, share=0.995, latency=11), []),
        (outcome(error=2e-3, latency=10), ["error in simulation rose from 1.00e-03 to 2.00e-03"]),
        (outcome(share=0.8, latency=10), ["FP16 share fell from 100% to 80%"]),
        (outcome(latency=13), ["latency in simulation rose from 10 ms to 13 ms"]),
        (outcome(backend="other"), ["it no longer runs in simulation"]),
        (outcome(backend="other", settings={"backends": ["other"]}), []),
    ],
)
def test_what_counts_as_a_regression(later, expected):
    night(outcome(latency=10))
    result = night(later)
    assert result.models["a"].latest.regressions == expected
    assert result.passed == (not expected)


def test_noise_on_an_exact_model_is_no_regression():
    night(outcome(error=0.0, latency=0.02))
    assert night(outcome(error=1e-7, latency=0.04)).passed


def test_a_regression_says_what_changed():
    night(outcome())
    later = outcome(
        2e-3, hashes={"model": "b" * 64}, versions={"onnx": "2"}, settings={"opset": 19}
    )
    assert night(later).models["a"].latest.changes == [
        "model file (aaaaaaaaaaaa -> bbbbbbbbbbbb)",
        "option opset (default -> 19)",
        "onnx (1 -> 2)",
    ]


def test_the_baseline_neither_drifts_nor_takes_a_bad_result():
    assert night(outcome(math.inf, status="failed")).models["a"].baseline is None
    verdicts = [night(outcome(error)).passed for error in (1e-3, 1.2e-3, 1.4e-3, 1.4e-3)]
    assert verdicts == [True, True, False, False]
    assert query("SELECT run FROM results JOIN baselines ON id = result") == [(2,), (2,)]
    assert query("SELECT error FROM results WHERE id = 1") == [(math.inf,)]


def test_accept_moves_the_baseline_but_never_to_a_failure(capsys):
    night(outcome())
    night(lambda job: outcome(5e-3, status="passed" if job.entry.name == "a" else "failed"))
    assert main(["nightly", "c.toml", "--accept", "--only", "b"]) == 2
    assert main(["nightly", "c.toml", "--accept"]) == 1
    assert "a: run 2 is now the baseline" in capsys.readouterr().err
    assert "accepted" in Path("out/index.html").read_text("utf-8")
    assert [model.status for model in night(outcome(5e-3)).models.values()] == [
        "passed",
        "regressed",
    ]


def test_an_interrupted_run_resumes_with_the_untried_models():
    with pytest.raises(KeyboardInterrupt):
        night(interrupted_at_b)
    assert "1 of 1 model passed" in Path("out/index.html").read_text("utf-8")
    night(outcome(1.1e-3), only=["a"])
    seen = []

    def answer(job):
        seen.append((job.entry.name, job.earlier))
        return None if job.earlier else outcome()

    result = night(answer)
    assert seen == [("b", None), ("a", outcome().provenance)]
    assert result.passed and result.run == 1 and result.models["a"].latest.error == 1e-3
    assert night(outcome()).run == 3 and not list(Path("out").glob(".*"))


def test_a_model_that_worsened_during_the_interruption_does_not_replace_its_baseline():
    with pytest.raises(KeyboardInterrupt):
        night(interrupted_at_b)
    model = night(outcome(5e-3)).models["a"]
    assert (model.status, model.baseline.error, model.earlier) == ("regressed", 1e-3, [])
    assert model.latest.folder != model.baseline.folder


def test_fresh_leaves_an_interrupted_run_for_good():
    with pytest.raises(KeyboardInterrupt):
        night(interrupted_at_b)
    assert [night(outcome(), resume=False).run, night(outcome()).run] == [2, 3]


def test_runs_at_once_each_keep_their_own_results():
    together = Barrier(4, timeout=120)

    def one(error):
        def answer(job):
            together.wait()
            return outcome(error)

        return night(answer)

    errors = [1e-3, 1.01e-3, 1.02e-3, 1.03e-3]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(one, errors))
    assert sorted(result.run for result in results) == [1, 2, 3, 4]
    assert [result.models["b"].latest.error for result in results] == errors
    assert query("PRAGMA integrity_check") == [("ok",)]
    assert query("SELECT count(*) FROM results") == [(8,)]


def test_old_reports_go_but_the_baseline_s_and_other_people_s_files_stay():
    for run in range(1, 6):
        night(outcome())
        if run == 2:
            Path("out/runs/2/a/notes.txt").write_text("mine")
    assert sorted(path.name for path in Path("out/runs").iterdir()) == ["1", "2", "4", "5"]
    assert [path.name for path in Path("out/runs/2").rglob("*.txt")] == ["notes.txt"]
    assert query("SELECT count(*) FROM results") == [(10,)]


def test_a_model_s_name_stays_text_and_inside_the_folder():
    names = ["../../x", "</script><b>", "A", "a", "/", "x'); DROP TABLE results; --"]
    tables = "".join(f'[models."{name}"]\n' for name in names)
    Path("c.toml").write_text(f'output = "out"\n[defaults]\nmodel = "m"\n{tables}')
    assert list(night(outcome()).models) == names
    logs = list(Path().rglob("log.txt"))
    assert {log.parent.parent for log in logs} == {Path("out/runs/1")}
    assert len({log.parent.name.lower() for log in logs}) == len(names)
    page = Path("out/index.html").read_text("utf-8")
    assert "&lt;/script&gt;&lt;b&gt;" in page and "<b>" not in page


def test_the_stored_history_of_format_1_goes_on():
    Path("out").mkdir()
    with contextlib.closing(sqlite3.connect("out/history.sqlite")) as connection:
        connection.executescript((HERE / "formats/history-1.sql").read_text())
    result = night(outcome(error=5e-3))
    model = result.models["a"]
    assert (result.run, model.status, model.baseline.run) == (3, "regressed", 1)
    assert [each.status for each in model.earlier] == ["passed", "regressed"]
    assert [each.status for each in result.models["b"].earlier] == ["error", "error"]


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda: query("UPDATE format SET version = 2"), "Upgrade castguard"),
        (lambda: query("DROP TABLE format"), "not a castguard history"),
        (lambda: Path("out/history.sqlite").write_text("not a database" * 99), "Restore it"),
        (lambda: Path("out/history.sqlite").unlink(), "index.html is in the way"),
    ],
)
def test_what_is_not_a_usable_history_is_left_alone(spoil, expected):
    night(outcome())
    spoil()
    before = {path: path.read_bytes() for path in Path("out").glob("*.*")}
    with pytest.raises(InputError, match=expected):
        night(outcome())
    assert {path: path.read_bytes() for path in Path("out").glob("*.*")} == before


def test_a_resumed_run_heeds_new_tolerances():
    night(outcome())
    with pytest.raises(KeyboardInterrupt):
        night(lambda job: outcome(2e-3) if job.entry.name == "a" else interrupted_at_b(job))
    Path("c.toml").write_text(CONFIG.replace("[models.a]", "[models.a]\nregression.error = 2"))
    resumed = night(lambda job: None if job.earlier else outcome(2e-3))
    assert (resumed.run, resumed.models["a"].status) == (2, "passed")


def test_accept_names_what_it_leaves_and_what_it_ignores(capsys):
    night(lambda job: outcome(status="passed" if job.entry.name == "a" else "failed"))
    Path("c.toml").write_text(f"{CONFIG}[models.new]\nregression.share = 5\n")
    assert main(["nightly", "c.toml", "--accept", "--fresh", "--wait", "5"]) == 1
    said = capsys.readouterr().err
    assert "b: not accepted, since its latest result is 'failed'" in said
    assert "new: not accepted, since it has no result yet" in said
    assert "--fresh does nothing" in said and "--wait does nothing" in said
    assert "regression.share is a fraction, so 5 allows 500%. For 5% write 0.05" in said


def test_any_number_of_runs_may_be_kept():
    Path("c.toml").write_text(CONFIG.replace("= 2", f"= {10**20}"))
    assert night(outcome()).passed
