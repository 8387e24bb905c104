"""Work that is done while a worker does its own."""

import os

import pytest

from castguard.base.errors import GraphError
from castguard.runtime.worker import Worker, meanwhile


def test_the_chore_runs_after_the_request_is_sent_and_before_the_reply_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    # Reading the pipe ends only when the chore has written to it, and the other way round.
    with Worker("pathlib:Path", [pipe], timeout=60) as worker:
        with meanwhile(lambda: pipe.write_text("both")) as written:
            assert worker.call("read_text") == "both"
        assert written.result() == 4


def test_it_runs_once_with_many_calls_or_none():
    done = []
    with Worker("builtins:str", ["a"]) as worker, meanwhile(lambda: done.append("during")):
        assert [worker.call("upper") for _ in range(2)] == ["A", "A"]
    with meanwhile(lambda: done.append("after")):
        done.append("block")
    assert done == ["during", "block", "after"]


def test_its_error_does_not_pass_for_the_workers():
    def fail():
        raise GraphError("the chore's")

    answers = []
    with (
        Worker("builtins:str", ["a"]) as worker,
        pytest.raises(GraphError, match="the chore's"),
        meanwhile(fail),
    ):
        answers.append(worker.call("upper"))
    assert answers == ["A"]
