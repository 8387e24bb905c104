import pytest

from castguard import BuildRequest, InputError, load_report
from castguard.targets.tensorrt import builder_flags


@pytest.mark.parametrize("size", ["2048", "2G", "2 GiB", "2048m"])
def test_the_workspace_size_reaches_the_printed_command(cli, size):
    status, out, _ = cli("--workspace-size", size)
    assert status == 0 and "--workspace-size=2048 " in out
    assert "--memPoolSize=workspace:2048 " in load_report("out/report.json").commands["trtexec"]


@pytest.mark.parametrize("size", ["-1", "big", "1.2.3G", True])
def test_a_size_that_cannot_be_read_is_refused(size):
    with pytest.raises(InputError, match="like 512 or 2G"):
        BuildRequest("model.onnx", "bundle", workspace_size=size)


@pytest.mark.needs("tensorrt_rtx")
def test_the_workspace_size_reaches_a_real_builder():
    import tensorrt_rtx as trt

    config = trt.Builder(trt.Logger()).create_builder_config()
    builder_flags.configure(config, trt, BuildRequest("model.onnx", "bundle", workspace_size=64))
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 64 * 2**20


@pytest.mark.parametrize(
    ("flags", "is_said"),
    [("", False), ("--exclude first", True), ("--exclude first --tf32", False)],
)
def test_tf32_is_offered_where_heavy_layers_stay_in_fp32(cli, flags, is_said):
    status, out, _ = cli("--no-probes", *flags.split())
    assert status == 0 and ("TF32 is off for the 50% of FLOPs" in out) is is_said
