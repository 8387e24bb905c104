"""The accumulator in a tactic's name. No engine here is real: these test only the reading."""

from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from candidates import lowered

import castguard
from castguard.analysis.cost.engine import kernel_rows
from castguard.analysis.cost.layout import EngineLayout, kernels_of, parse_log
from castguard.targets.backend import Backend, Loaded
from graphs import model_of, weights

# From the engine dumps of NVIDIA's trt-engine-explorer, without the tile sizes of the longest.
FP16 = "sm80_xmma_fprop_implicit_gemm_f16f16_f16f16_f16_nhwckrsc_nhwc"
FP32 = "trt_turing_cutlass_image_network_first_layer_hmma_fprop_f16f16f32_nhwc_nhwc_k64r7s7c4"
NAMES = {
    FP16: "fp16",
    "ampere_h16816cudnn_256x64_ldg8_relu_exp_stages_64x3_small_nhwc_tn_v1": "fp16",
    "ampere_h1688cudnn_128x128_ldg8_relu_exp_interior_nhwc_tn_v1": "fp16",
    FP32: "fp32",
    "sm80_xmma_fprop_implicit_gemm_f32f32_tf32f32_f32_nhwckrsc_nhwc": "fp32",
    "sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_nhwckrsc_nhwc": "fp32",
    "ampere_scudnn_128x64_relu_medium_nn_v1": "fp32",
    "sm80_xmma_fprop_implicit_gemm_interleaved_i8f16_i8i32_f32_nchw_vect_c_32kcrs": None,
    "turing_fp16_i8816cudnn_int8_128x128_ldg16_relu_small_nt_v1": None,
    "sm50_xmma_pooling_fw_4d_FP16FP32NHWC_Average_FastDiv_CAlign4": None,
    # From users' published profiles.
    "trt_ampere_h16816gemm_128x64_ldg8_nn_v1": "fp16",
    "sm80_xmma_gemm_f16f16_f16f32_f32_nn_n": "fp32",
    # From TensorRT-RTX's log.
    "__myelin_CASK_STUB": None,
    "_gemm_mha_v2_0x340bdf4edacd1121898db99b5b70e75f": None,
}


def layer(tactic, *nodes, kind="gemm"):
    metadata = "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes)
    return {"Name": "k", "LayerType": kind, "TacticName": tactic, "Metadata": metadata}


@pytest.mark.parametrize(("tactic", "accumulator"), NAMES.items())
def test_the_inspector_and_the_log_give_a_tactics_accumulator(tactic, accumulator):
    line = f"Name: k, LayerType: gemm, Inputs: [], Outputs: [], TacticName: {tactic}, StreamId: 0, Metadata: [ONNX Layer: a]"
    (logged,) = parse_log([f"Layers:\n{line}"]).kernels
    assert [logged] == kernels_of([layer(tactic, "a")])
    assert logged.accumulator == accumulator and logged.nodes == ["a"]


class Inspected(Backend):
    """It builds nothing, and lists the layers that it was given."""

    name, runs = "tensorrt", False

    def __init__(self, layers):
        self.layout = EngineLayout(kernels_of(layers))

    def start(self):
        return "1"

    @contextmanager
    def load(self, graph, feeds):
        yield Loaded(None, placement=lambda: (kernel_rows(graph, self.layout), ""))


# A sum of ones stalls at 16384 in an FP16 accumulator.
STALLING = model_of(
    "(float[N,20000] x) => (float[N,32] y) { [long] h = MatMul(x, L) [act] a = Relu(h) [short] y = MatMul(a, V) }",
    L=np.ones((20_000, 32), np.float32) * np.float32([1, 0.5] * 16),
    V=weights(scale=0.1),
)
ONES = {"x": np.float32([[0, 2, *[1] * 19_998]])}


@pytest.fixture
def checked(monkeypatch, tmp_path):
    """Run `check` beside an engine with these layers."""

    def run(*layers):
        backend = Inspected(layers)
        monkeypatch.setattr("castguard.targets.backends.create_backend", lambda *_: backend)
        onnx.save(STALLING, fp32 := tmp_path / "fp32.onnx")
        onnx.save(lowered(STALLING), fp16 := tmp_path / "fp16.onnx")
        return castguard.check(fp32, fp16, ONES, backends=["tensorrt"])

    return run


@pytest.mark.parametrize(
    ("layers", "in_fp32"),
    [
        ([layer(FP32, "long"), layer(FP16, "short")], True),
        ([layer("__myl_Move", "long", kind="kgen"), layer(FP32, "long")], True),
        ([layer(FP16, "long", "act"), layer(FP32, "short")], False),
        ([layer("unknown", "long"), layer("unknown", "short")], False),
        ([layer(FP16, "long"), layer(FP32, "long")], False),
    ],
)
def test_a_node_is_simulated_with_the_accumulator_in_its_kernel_s_name(checked, layers, in_fp32):
    simulated = checked(*layers).checks[0]
    assert simulated.passed == in_fp32
    assert not in_fp32 or "1 node with FP32 kernel names" in simulated.arithmetic


@pytest.mark.parametrize("other", [FP16, "unknown"])
def test_a_node_adds_in_fp32_only_if_all_its_kernels_show_it(checked, other):
    assert not checked(layer(FP32, "long"), layer(other, "long")).checks[0].passed


def test_an_accumulator_that_the_engine_lacks_is_not_blamed(checked):
    report = checked(layer(FP32, "long", "act"), layer(FP16, "short"))
    assert report.passed and not report.faults


def test_a_run_fails_if_an_engine_that_never_ran_narrows_an_fp32_product(monkeypatch, convert):
    backend = Inspected([layer(FP16, "long", "act"), layer(FP16, "short")])
    monkeypatch.setattr("castguard.targets.backends.create_backend", lambda *_: backend)
    report = convert(STALLING, ONES, backends=["tensorrt"], exclude="long").report
    assert not report.passed and "the FP32 'long' low-precision kernels" in report.verdict
