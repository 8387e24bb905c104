"""What holds weights must go when its step ends, and not wait for the cycle collector."""

import gc

import pytest

from castguard.runtime.session import Session, Stepper
from graphs import LINEAR, model_of, rows


def holders():
    return {each for each in gc.get_objects() if type(each) in (Session, Stepper)}


@pytest.mark.parametrize("options", [{}, {"max_error": 1e-5}, {"accumulate": "fp16"}])
def test_no_runner_outlives_a_run(convert, options):
    gc.disable()
    try:
        before = holders()
        assert convert(model_of(LINEAR), {"x": rows()}, **options).report.stages
        assert holders() <= before
    finally:
        gc.enable()
