"""What each target decides, and the sources of what it knows."""

from typing import get_args

import onnx
import onnx_graphsurgeon as gs
import pytest

from castguard import InputError
from castguard.base.options import Options, TargetName
from castguard.graph.schemas import signature_of
from castguard.targets.base import support_of, target_for
from graphs import LINEAR, model_of, rows, weights

UPSAMPLING = model_of(
    "(float[1,4,T] x) => (float[1,4,U] y) { h = Conv(x, K) [up] y = ConvTranspose(h, K) }",
    K=weights(shape=(4, 4, 3)),
)


@pytest.mark.parametrize("name", get_args(TargetName))
def test_each_fact_of_each_target_has_a_source(name):
    for table in map(support_of, target_for(Options(target=name)).runtimes):
        assert table.gap and {fact.source for fact in (*table.gap, *table.missing)} <= set(
            table.sources
        )


@pytest.mark.parametrize("runtime", ["tensorrt", "onnxruntime", "webgpu"])
def test_each_op_of_a_table_exists(runtime):
    table = support_of(runtime)
    for op in {op for gap in table.gap for op in gap.ops | gap.except_ops}:
        domain, _, name = op.rpartition("::")
        assert signature_of(gs.Node(name, domain=domain), onnx.defs.onnx_opset_version()), op


def test_webgpu_keeps_its_broken_kernel_in_fp32_and_needs_no_engine(convert):
    data = {"x": rows(shape=(1, 4, 16))}
    run = convert(UPSAMPLING, data, target="webgpu")
    assert run.kept["up"] == "not supported" and run.report.build_command is None
    assert convert(UPSAMPLING, data).kept == {}
    with pytest.raises(InputError, match="no BF16"):
        convert(UPSAMPLING, data, target="webgpu", precision="bf16")


@pytest.mark.runs_on("ort-webgpu")
def test_webgpu_is_checked_on_its_own_kernels_by_default(convert):
    report = convert(model_of(LINEAR), {"x": rows()}, target="webgpu", backends=[]).report
    assert report.passed and "in simulation and on ort-webgpu" in report.verdict
