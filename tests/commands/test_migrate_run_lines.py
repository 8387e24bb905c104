"""`castguard run` accepts every command line that `castguard migrate` prints."""

import itertools
import shlex

import pytest

from castguard.base.options import Options
from castguard.commands.cli.main import build_parser
from castguard.commands.cli.parser import keywords_from
from castguard.commands.migrate.migration import migrate
from castguard.targets.base import target_for
from graphs import LINEAR, graph_of

PRECISIONS = ("--fp16", "--bf16", "--int8", "--fp8", "--int4", "--best")
RANGE = "--minShapes=x:1x32 --optShapes=x:4x32 --maxShapes=x:8x32"


def printed_options(folder, flag_sets):
    """The options of each printed line, once its target has accepted them."""
    script = folder / "build.sh"
    script.write_text("".join(f"trtexec --onnx=m.onnx {flags}\n" for flags in flag_sets))
    (file,) = migrate([script], "11.4.1", write=False).files
    accepted = []
    for line in (line for build in file.builds for line in build.run):
        arguments = build_parser().parse_args(shlex.split(line)[1:])
        options = Options.from_keywords(keywords_from(arguments, Options))
        target_for(options).fix_given_shapes(graph_of(LINEAR))
        accepted.append(options)
    return accepted


@pytest.mark.parametrize("device", ["", "--useDLACore=0 --allowGPUFallback"])
@pytest.mark.parametrize(
    "more",
    [
        "",
        RANGE,
        "--shapes=x:2x32",
        "--layerPrecisions=*:fp32,-a:fp16,b*:int8",
        "--inputIOFormats=fp16:chw --outputIOFormats=fp16:chw",
    ],
)
def test_every_combination_of_precisions_gives_an_accepted_line(tmp_path, device, more):
    combinations = [each for n in (1, 2, 3) for each in itertools.combinations(PRECISIONS, n)]
    flag_sets = [" ".join([*each, device, more]) for each in combinations]
    # Only --int4 alone has no line.
    assert len(printed_options(tmp_path, flag_sets)) >= len(combinations) - 1


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--bf16 --int8", [("fp16", "int8", "tensorrt")]),
        ("--useDLACore=0 --fp16 --bf16", [("fp16", None, "dla-orin"), ("bf16", None, "tensorrt")]),
        ("--useDLACore=0 --int8 --fp8", [("fp16", "int8", "dla-orin"), ("fp16", "fp8", "tensorrt")]),
    ],
)  # fmt: skip
def test_a_line_asks_for_the_nearest_thing_that_exists(tmp_path, flags, wanted):
    lines = printed_options(tmp_path, [flags])
    assert [(each.precision, each.quantize, each.target) for each in lines] == wanted


def test_a_dla_build_gets_the_shape_that_it_was_tuned_for(tmp_path):
    (options,) = printed_options(tmp_path, [f"--useDLACore=0 --fp16 {RANGE}"])
    assert options.shape == {"x": (4, 32)}


@pytest.mark.parametrize(
    ("flags", "caches"),
    [
        ("--int8 --calib=old.cache", ["old.cache"]),
        ("--best --calib='my scales.txt'", ["my scales.txt"]),
        ("--int8 --calib=$CACHE", ["CALIBRATION.cache"]),
        ("--int8", [None]),
        ("--fp16 --calib=old.cache", [None]),
    ],
)
def test_a_dropped_cache_goes_into_the_int8_line(tmp_path, flags, caches):
    assert [each.calibration_cache for each in printed_options(tmp_path, [flags])] == caches


@pytest.mark.parametrize(
    ("argument", "cache"),
    [("'yolo_calib.cache'", "yolo_calib.cache"), ("path", "CALIBRATION.cache")],
)
def test_a_calibrator_gives_the_line_its_cache(tmp_path, argument, cache):
    (script := tmp_path / "build.py").write_text(
        "import tensorrt as trt\nbuilder = trt.Builder(trt.Logger())\n"
        "network = builder.create_network(0)\nconfig = builder.create_builder_config()\n"
        f"config.set_flag(trt.BuilderFlag.INT8)\nconfig.int8_calibrator = Mine({argument})\n"
    )
    ((line,),) = (build.run for build in migrate([script], "11.4.1", write=False).files[0].builds)
    assert line.endswith(f"--quantize int8 --calibration-cache={cache}")
