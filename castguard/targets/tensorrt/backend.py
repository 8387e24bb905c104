"""TensorRT and TensorRT-RTX as backends: always strongly typed, and run where there is a GPU."""

import importlib.util
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import onnx_graphsurgeon as gs

from castguard.analysis.cost.engine import kernel_rows
from castguard.analysis.cost.layout import EngineLayout
from castguard.base import dtypes, errors
from castguard.base.declare import flag_of
from castguard.base.errors import GraphError, InputError, install_command, install_step
from castguard.base.formats.report import KernelRow
from castguard.base.options import DEFAULTS, SHAPE_OPTIONS, BuilderOptions
from castguard.base.text import counted, listed, size_text
from castguard.data.fit import dims_text
from castguard.graph import edit, plugins, walk
from castguard.graph.model_file import save_model
from castguard.graph.retype import has_low_precision
from castguard.graph.weights import weight_bytes, weight_of
from castguard.runtime.batching import Feed
from castguard.runtime.worker import Worker
from castguard.targets import cuda
from castguard.targets.backend import Backend, Loaded, Unavailable, remotely, trial_graph
from castguard.targets.base import Target
from castguard.targets.tensorrt.bisection import first_refused
from castguard.targets.tensorrt.builder import Builder, Built, Settings, Transform
from castguard.targets.tensorrt.profile import given_inputs, profile_of, resolve_profiles
from castguard.targets.tensorrt.shapes import Profile

_OLDEST_STRONGLY_TYPED = (10, 12)
# The parser maps external weights, and copies those of a single file twice.
_WORTH_MAPPING_BYTES = 2**24
# The compiler may look into a smaller constant.
_WORTH_SHARING_BYTES = 2**18
_WITH_WEIGHTS = ("MatMul", "Gemm", "Conv")
_REFUSED_RANGE = (
    "{} builds the model for one shape, but refuses the range that castguard inferred, so the "
    "engine takes that shape alone. Give --minShapes and --maxShapes for a range. ({})"
)


class TensorRTBackend(Backend):
    def __init__(self, name: str, target: Target, scratch: Path) -> None:
        self._target, options = target, target.options
        self.name, self._options, self._scratch = name, options, scratch
        self._is_rtx = name == "tensorrt-rtx"
        self._plugins = tuple(str(Path(path).absolute()) for path in options.plugins)
        self.runs = self._hides_gpu = self._is_stopped = False
        self.gpu: cuda.LocalGpu | None = None
        # Feeds, shorter than the data, that an engine should take too.
        self.shortest: Sequence[Feed] = ()
        # For each graph that is still in use: whether those were refused, and its last engine.
        self.refused_shortest = WeakKeyDictionary[gs.Graph, bool]()
        self.built = WeakKeyDictionary[gs.Graph, Built]()
        # Whether an engine that ships can be built for every RTX GPU, and still run here.
        self.is_portable = self._is_rtx
        self._queue = ThreadPoolExecutor(1)
        self._begun: dict[gs.Graph, Future[Built]] = {}
        self._process: Worker | None = None
        self._last_refused: str | None = None

    @property
    def is_installed(self) -> bool:
        return is_installed(self.name)

    def start(self) -> str:
        """Check the builder and return its version. `runs` is set if a trial engine is right."""
        install = install_step("rtx" if self._is_rtx else "tensorrt")
        if not self.is_installed:
            raise Unavailable(f"{self.name} is not installed", install)
        self._process = first = self._new_worker("builder:Builder")
        asked = self._queue.submit(first.call, "version")
        self.gpu = gpu = cuda.find_gpu()
        if gpu and (obstacle := gpu.obstacle(self.name, cuda.cuda_of_wheel(self.name))):
            self.gpu_fault = Unavailable(*obstacle)
        self._hides_gpu = gpu is None or self.gpu_fault is not None
        try:
            version = asked.result()
            cores = 0 if self._hides_gpu or self._is_rtx else self._call("dla_cores")
        except GraphError as error:
            first.close()
            if any(path in str(error) for path in self._plugins):
                step = f"Build it against the installed {self.name}."
                raise InputError(f"a plugin library does not load: {error}", step) from error
            raise Unavailable(f"{self.name} does not load: {error}", install) from error
        if gpu or not self._is_rtx:
            # Only a build without a GPU can go on in this process, which saves it an import.
            first.close()
        if refusal := self._target.builder_refusal(version, self._is_rtx, cores):
            raise Unavailable(refusal, "Build there, with the trtexec line in the report.")
        if not self._is_rtx and tuple(map(int, version.split(".")[:2])) < _OLDEST_STRONGLY_TYPED:
            raise Unavailable(f"TensorRT {version} is older than 10.12", install)
        if not self._hides_gpu:
            self._try_the_gpu()
        if self._hides_gpu and not self._is_rtx:
            step = f"TensorRT-RTX builds without one. {install_step('rtx')}"
            raise self.gpu_fault or Unavailable("TensorRT needs an NVIDIA GPU", step)
        where = f" on {gpu.name}" if gpu and self.runs else ""
        return f"{'TensorRT-RTX' if self._is_rtx else 'TensorRT'} {version}{where}"

    def _try_the_gpu(self) -> None:
        """Build and run a trial engine, and record what works on this GPU and what does not."""
        graph, engine = trial_graph(), self._scratch / "trial.engine"
        # TensorRT-RTX's portable engine leaves some GPUs out, such as Turing's.
        for for_this_gpu in (False, True) if self._is_rtx else (True,):
            self.is_portable, built, self.runs = not for_this_gpu, None, True
            try:
                built = self.build(graph, [Profile({}, {})], engine, for_this_gpu=for_this_gpu)
                with self.open(graph, engine, built) as loaded:
                    loaded.require_trial_passes()
                return
            except errors.NoCudaRuntime as error:
                is_old = cuda.cuda_of_wheel(self.name) == 12
                wheel = "nvidia-cuda-runtime-cu12" if is_old else "nvidia-cuda-runtime~=13.0"
                fault = Unavailable(str(error), f"Run `{install_command(wheel)}`.")
                break
            except GraphError as error:
                step = "Run `nvidia-smi`: the GPU may be full, or outside the support matrix."
                fault = Unavailable(f"a trial engine failed: {error}", step)
        self.runs, self.gpu_fault, self.is_portable = False, fault, self._is_rtx
        # TensorRT-RTX builds without a GPU, and TensorRT without the runtime library.
        self._hides_gpu = self._is_rtx or built is None

    @property
    def why_not_run(self) -> str:
        return "the GPU is unusable" if self.gpu_fault else "no GPU"

    def stop(self) -> None:
        self._is_stopped = True
        self.end_process()
        self._queue.shutdown(cancel_futures=True)

    def end_process(self) -> None:
        if self._process is not None:
            self._process.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        """Call a builder in a process of its own, whose end gives back its memory and the GPU."""
        if self._is_stopped:
            raise errors.Hang("it was stopped")
        if not (self._process and self._process.is_alive):
            self._process = self._new_worker("builder:Builder")
        with self._process as worker:
            return worker.call(method, *arguments)

    def _new_worker(self, served: str) -> Worker:
        environment = cuda.runtime_environment(self.name)
        environment["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(self._is_rtx))
        environment["POLYGRAPHY_AUTOINSTALL_DEPS"] = "0"
        if self._hides_gpu:
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        timeout = self._options.backend_timeout
        return Worker(f"{__package__}.{served}", (self.name, self._plugins), environment, timeout)

    def build(
        self,
        graph: gs.Graph,
        profiles: list[Profile],
        engine: Path | None,
        transform: Transform | None = None,
        for_this_gpu: bool = False,
        narrower: list[Profile] | None = None,
    ) -> Built:
        """Write the engine. Raises GraphError if it is refused, or whatever `transform` raises.

        Where only the range is refused, the engine gets the `narrower` one. If there is none, and
        the user gave no shape, it gets a single shape.
        """

        def attempt(part: gs.Graph, wanted: list[Profile] = profiles) -> Built:
            return self._build(part, wanted, engine, transform, for_this_gpu)

        try:
            return attempt(graph)
        except GraphError as error:
            is_named = isinstance(error, errors.Refusal) and error.node
            if transform or is_named or isinstance(error, errors.Hang | errors.IncompleteProfile):
                raise
            was_parsed, pinned = not isinstance(error, errors.Refusal), [profiles[-1].pinned()]
            if was_parsed and narrower and narrower != profiles:
                built = self.build(graph, narrower, engine, for_this_gpu=for_this_gpu)
                return replace(built, is_narrowed=True)
            if was_parsed and pinned != profiles and not given_inputs(self._options):
                with suppress(GraphError):
                    warning = _REFUSED_RANGE.format(self.name, error)
                    return replace(attempt(graph, pinned), profile_warning=warning)
            if (node := first_refused(graph, error, attempt, self._last_refused)) is None:
                raise
            self._last_refused = node.name
            cause = f"node {node.name!r} ({node.op}) is the first that does not build: {error}"
            raise errors.Refusal(cause, node.name) from error

    def _build(
        self,
        graph: gs.Graph,
        profiles: list[Profile],
        engine: Path | None,
        transform: Transform | None,
        for_this_gpu: bool,
    ) -> Built:
        options, dla = BuilderOptions.part_of(self._options), self._target.dla_settings(graph)
        settings = Settings(profiles, options, dla, self._scratch / "timing.cache", for_this_gpu)
        call = partial(self._call, "build")
        build = Builder(self.name, self._plugins).build if transform else call
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            model, is_large = Path(folder, "model.onnx"), weight_bytes(graph) > _WORTH_MAPPING_BYTES
            save_model(_with_ranks(graph, profiles[0]), model, apart=is_large)
            built: Built = build(model, engine and engine.absolute(), settings, transform)
        # Only the parser knows whether a fixed input is a shape tensor, which takes values.
        fixed = {port.name: port.shape for port in built.inputs if -1 not in port.shape}
        for option in SHAPE_OPTIONS:
            for name, dims in getattr(self._options, option).items():
                if fixed.get(name, dims) != dims and name not in built.profiles[0].values:
                    cause = f"{flag_of(option)} gives {name!r} {dims_text(dims)}, but it is fixed"
                    raise InputError(f"{cause} at {dims_text(fixed[name])}", "Leave it out.")
        return built

    def _build_for(self, graph: gs.Graph, seen: Profile, engine: Path | None) -> Built:
        """Build for the data and the shortest feeds, or for the data alone if that is refused."""

        def profiles_for(sizes: Profile) -> list[Profile]:
            profiles = resolve_profiles(graph, self._options, sizes)
            if not self.runs:
                return profiles
            # An engine that is to run has to take the data, whatever the user's profile says.
            if len(profiles) == 1:
                return [profiles[0].joined(seen)]
            return [*profiles, *resolve_profiles(graph, DEFAULTS, seen)]

        widest = profiles_for(seen.joined(profile_of(self.shortest)))
        return self.build(graph, widest, engine, None, self.runs, narrower=profiles_for(seen))

    def _with_plugins(self, graph: gs.Graph) -> gs.Graph:
        return plugins.as_shipped(graph, keeping_outputs=True) if self._plugins else graph

    def begin(self, graph: gs.Graph, feeds: Iterable[Feed], may_ship: bool) -> None:
        whole, seen = self._with_plugins(graph), profile_of(feeds)
        if may_ship or has_low_precision(graph) or self._options.backends or not self._is_rtx:
            self._begun[graph] = self._queue.submit(self._build_for, whole, seen, Path(os.devnull))
        else:
            self._begun[graph] = self._queue.submit(self._compile_fp32, whole, seen)

    def _compile_fp32(self, graph: gs.Graph, seen: Profile) -> Built:
        """Find a graph's kernels, or its refusal. The builder copies each weight several times."""
        lighter = _with_shared_weights(graph)
        built = self._build_for(lighter, seen, None)
        if built.layout and built.layout.weight_bytes:
            size = built.layout.weight_bytes + weight_bytes(graph) - weight_bytes(lighter)
            return replace(built, layout=replace(built.layout, weight_bytes=size))
        return built

    @contextmanager
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> Iterator[Loaded]:
        whole = self._with_plugins(graph)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            engine = Path(folder, "model.engine")
            if self.runs:
                built = self._build_for(whole, profile_of(feeds), engine)
            else:
                if graph not in self._begun:
                    self.begin(graph, feeds, may_ship=False)
                built = self._begun.pop(graph).result()
            self.refused_shortest[graph] = built.is_narrowed
            with self.open(whole, engine, built) as loaded:
                yield loaded

    @contextmanager
    def open(self, graph: gs.Graph, engine: Path, built: Built) -> Iterator[Loaded]:
        """Prepare to run an engine that `build` made of `graph`."""
        self.built[graph] = built
        detail = describe(graph, built)
        if not self.runs or built.profile_warning:
            why = "built for one shape" if self.runs else self.why_not_run
            rows = kernel_rows(graph, built.layout) if built.layout else []
            yield replace(
                Loaded(None, f"not run ({why}); {detail}", built.tf32, built.bytes),
                placement=lambda: (rows, ""),
                messages=built.messages.copy,
                profile_warning=built.profile_warning,
            )
            return
        with self._new_worker("runner:EngineRunner") as worker:
            worker.call("load", engine.absolute(), self._target.dla_settings(graph))

            def placement() -> tuple[list[KernelRow], str]:
                layout = replace(built.layout or EngineLayout([]), kernels=worker.call("kernels"))
                self.built[graph] = replace(built, layout=layout)
                kernels = kernel_rows(graph, layout)
                counts = Counter(kernel.provider for kernel in kernels).items()
                return kernels, ", ".join(f"{counted(n, 'layer')} on {at}" for at, n in counts)

            def messages() -> list[str]:
                return [*built.messages, *worker.call("messages")]

            run, latency = (remotely(worker, method, graph) for method in ("run", "latency"))
            yield Loaded(run, detail, built.tf32, built.bytes, latency, placement, messages)


def is_installed(builder: str) -> bool:
    return importlib.util.find_spec(builder.replace("-", "_")) is not None


def _with_ranks(graph: gs.Graph, profile: Profile) -> gs.Graph:
    """Give each input a rank from the profile, since the parser takes none to mean a scalar."""
    if any(tensor.shape is None for tensor in graph.inputs):
        graph = edit.clone(graph)
        for tensor in graph.inputs:
            if tensor.shape is None:
                tensor.shape = [None] * len(profile.shapes[tensor.name].opt)
    return graph


def _with_shared_weights(graph: gs.Graph) -> gs.Graph:
    """Return a copy in which like layers have the first one's weights, and get the same kernels.

    The layers that read one tensor may be merged, and so are alike only as a group.
    """
    graph, first = edit.clone(graph), dict[str, list[gs.Constant]]()
    readers: dict[gs.Tensor, dict[gs.Node, gs.Constant]] = defaultdict(dict)
    for node in graph.nodes:
        if walk.op_of(node) in _WITH_WEIGHTS and isinstance(node.inputs[1], gs.Constant):
            readers[node.inputs[0]][node] = node.inputs[1]
    for layers in readers.values():
        own = list(layers.values())
        if all(len(w.outputs) == 1 and weight_of(w).nbytes >= _WORTH_SHARING_BYTES for w in own):
            kind = str([(node.op, node.attrs, w.dtype, w.shape) for node, w in layers.items()])
            for node, weights in zip(layers, first.setdefault(kind, own), strict=True):
                node.inputs[1] = weights
    return graph


def describe(graph: gs.Graph, built: Built) -> str:
    parts = [f"{size_text(built.bytes)} engine" if built.bytes else "compiled"]
    if built.heavy_layers:
        layers = ", ".join(f"{n} {kind}" for kind, n in sorted(built.heavy_layers.items()))
        parts.append(f"heavy layers {re.sub('fp|bf|int', lambda word: word[0].upper(), layers)}")
    clips = (node for node in walk.all_nodes(graph) if node.op == "Clip")
    names = (node.name for node in clips if node.outputs[0].dtype in dtypes.FLOATS)
    if split := [name for name in names if name in built.elementwise_nodes]:
        parts.append(f"Clips parsed as two layers: {listed(split, 3)}")
    for name, span in built.profiles[0].values.items():
        values = " to ".join(dict.fromkeys(map(dims_text, (span.min, span.max))))
        parts.append(f"{name!r} is a shape, and may contain only {values}")
    return ", ".join(parts)
