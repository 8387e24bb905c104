"""Time a graph on a CUDA GPU: compiled by PyTorch, and replayed without the host's overhead."""

import statistics
from collections import Counter
from typing import Any

import onnx
import torch
from torch._inductor import config

from benchmarks.torch_graph import TorchGraph
from castguard.runtime.batching import Feed

_WARM_UPS, _REPLAYS, _NAMED_KERNELS = 5, 50, 8


def choose_arithmetic(tf32: bool = False, adds_in_fp16: bool = False) -> None:
    """Only cuBLAS can be told to accumulate in FP16."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cuda.matmul.allow_fp16_accumulation = adds_in_fp16


class Replay:
    """One inference as a CUDA graph. Its inputs and outputs stay on the GPU."""

    def __init__(self, model: onnx.ModelProto, feed: Feed, tf32: bool) -> None:
        choose_arithmetic(tf32)
        torch.backends.cudnn.benchmark = config.freezing = True
        runner, self._graph = TorchGraph(model, "cuda", fuses=True), torch.cuda.CUDAGraph()
        with torch.no_grad():
            module, inputs = runner.traced(feed)
            compiled = torch.compile(module, fullgraph=True, dynamic=False)
            for _ in range(_WARM_UPS):
                compiled(*inputs)
            torch.cuda.synchronize()
            with torch.cuda.graph(self._graph):
                outputs = compiled(*inputs)
        # The CUDA graph holds only their addresses.
        self._memory = runner, compiled, inputs, outputs
        self._graph.replay()
        self.outputs = runner.arrays(outputs)

    def milliseconds(self) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_WARM_UPS + _REPLAYS + 1)]
        for event in events:
            self._graph.replay()
            event.record()
        torch.cuda.synchronize()
        timed = events[_WARM_UPS:]
        return float(statistics.median(map(torch.cuda.Event.elapsed_time, timed, timed[1:])))

    def kernels(self) -> dict[str, Any]:
        """How many run, and the microseconds of the slowest. Profiling slows later replays."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._graph.replay()
            torch.cuda.synchronize()
        ran = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        times = Counter[str]()
        for event in ran:
            times[event.name[:100]] += round(event.device_time)
        return {"count": len(ran), "slowest": dict(times.most_common(_NAMED_KERNELS))}
