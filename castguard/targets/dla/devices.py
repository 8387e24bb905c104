"""The machines that have a DLA."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DlaDevice:
    title: str
    has_gpu_fallback: bool
    computes_int8: bool
    largest_batch: int
    # The releases, as (major, minor, patch), that build strongly typed networks for its DLA.
    oldest_tensorrt: tuple[int, int, int]
    tensorrt_without_dla: tuple[tuple[int, int, int], ...]
    needs: str


DEVICES = {
    "dla-orin": DlaDevice(
        title="Orin",
        has_gpu_fallback=True,
        computes_int8=True,
        largest_batch=4096,
        oldest_tensorrt=(11, 4, 1),
        tensorrt_without_dla=((11, 5, 0),),
        needs="a Jetson AGX Orin with TensorRT 11.4.1 and JetPack 7.2.2 or later",
    ),
    "dla-woa": DlaDevice(
        title="Windows on ARM",
        has_gpu_fallback=False,
        computes_int8=False,
        largest_batch=1,
        oldest_tensorrt=(11, 4, 0),
        tensorrt_without_dla=(),
        needs="a Windows on ARM machine with a DLA, such as RTX Spark, and TensorRT 11.4 or later",
    ),
}
