"""TensorRT and TensorRT-RTX as backends: always strongly typed, and run where there is a GPU."""

import importlib.util
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

import onnx_graphsurgeon as gs

from castguard.analysis.cost.engine import kernel_rows
from castguard.analysis.cost.layout import EngineLayout
from castguard.base import dtypes, errors
from castguard.base.declare import flag_of
from castguard.base.errors import GraphError, InputError, install_command, install_step
from castguard.base.formats.report import KernelRow
from castguard.base.options import SHAPE_OPTIONS, BuilderOptions
from castguard.base.text import counted, listed, size_text
from castguard.data.fit import dims_text
from castguard.graph import edit, plugins, walk
from castguard.graph.model_file import save_model
from castguard.graph.weights import weight_bytes
from castguard.runtime.batching import Feed
from castguard.runtime.worker import Worker
from castguard.targets import cuda
from castguard.targets.backend import Backend, Loaded, Unavailable, remotely, trial_graph
from castguard.targets.base import Target
from castguard.targets.tensorrt.bisection import first_refused
from castguard.targets.tensorrt.builder import Builder, Built, Settings, Transform
from castguard.targets.tensorrt.profile import Profile, fitted_to_data, profile_of, resolve_profiles

_OLDEST_STRONGLY_TYPED = (10, 12)
# The parser maps external weights, and copies those of a single file twice.
_WORTH_MAPPING_BYTES = 2**24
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
        self.runs = self._uses_gpu = False
        self.gpu: cuda.LocalGpu | None = None
        # What it last made of each graph that is still in use.
        self.built: WeakKeyDictionary[gs.Graph, Built] = WeakKeyDictionary()
        # Whether an engine that ships can be built for every RTX GPU, and still run here.
        self.is_portable = self._is_rtx
        # Without a GPU to give back, one process serves all builds.
        self._process: Worker | None = None
        self._queue, self._is_stopped = ThreadPoolExecutor(1), False
        self._begun: dict[gs.Graph, Future[Built]] = {}
        self._last_refused: str | None = None

    @property
    def is_installed(self) -> bool:
        return is_installed(self.name)

    def start(self) -> str:
        """Check the builder and return its version. `runs` is set if a trial engine is right."""
        install = install_step("rtx" if self._is_rtx else "tensorrt")
        if not self.is_installed:
            raise Unavailable(f"{self.name} is not installed", install)
        self.runs, self._uses_gpu, self.gpu_fault = False, False, None
        # It loads while the driver is asked, and serves unless there is a GPU to show it.
        self.expect_work()
        self.gpu = gpu = cuda.find_gpu()
        if gpu and (obstacle := gpu.obstacle(self.name, cuda.cuda_of_wheel(self.name))):
            self.gpu_fault = Unavailable(*obstacle)
        self._uses_gpu = gpu is not None and self.gpu_fault is None
        if self._uses_gpu:
            self._process = None
        version, cores = self._identify(install)
        if refusal := self._target.builder_refusal(version, self._is_rtx, cores):
            raise Unavailable(refusal, "Build there, with the trtexec line in the report.")
        if not self._is_rtx and tuple(map(int, version.split(".")[:2])) < _OLDEST_STRONGLY_TYPED:
            raise Unavailable(f"TensorRT {version} is older than 10.12", install)
        if self._uses_gpu:
            self._try_the_gpu()
        if not self._is_rtx and not self._uses_gpu:
            step = f"TensorRT-RTX builds without one. {install_step('rtx')}"
            raise self.gpu_fault or Unavailable("TensorRT needs an NVIDIA GPU", step)
        where = f" on {gpu.name}" if gpu and self.runs else ""
        return f"{'TensorRT-RTX' if self._is_rtx else 'TensorRT'} {version}{where}"

    def _identify(self, install: str) -> tuple[str, int]:
        """Return the builder's version, and the number of DLA cores."""
        asks_for_cores = self._uses_gpu and not self._is_rtx
        try:
            with self._worker() as worker:
                return worker.call("version"), worker.call("dla_cores") if asks_for_cores else 0
        except GraphError as error:
            if any(path in str(error) for path in self._plugins):
                step = f"Build it against the installed {self.name}."
                raise InputError(f"a plugin library does not load: {error}", step) from error
            raise Unavailable(f"{self.name} does not load: {error}", install) from error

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
        self._uses_gpu = built is not None and not self._is_rtx

    @property
    def why_not_run(self) -> str:
        return "the GPU is unusable" if self.gpu_fault else "no GPU"

    def expect_work(self) -> None:
        self._process = self._process or self._new_worker()
        self._process.start()

    def stop(self) -> None:
        self._is_stopped = True
        if self._process is not None:
            self._process.close()
        self._queue.shutdown(cancel_futures=True)

    @contextmanager
    def _worker(self) -> Iterator[Worker]:
        if self._is_stopped:
            raise errors.Hang("it was stopped")
        self._process = worker = self._process or self._new_worker()
        is_reusable = False
        try:
            yield worker
            is_reusable = not self._uses_gpu
        finally:
            if not is_reusable:
                self._process = None
                worker.close()

    def _new_worker(self) -> Worker:
        environment = {
            "POLYGRAPHY_USE_TENSORRT_RTX": str(int(self._is_rtx)),
            "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
            **cuda.runtime_environment(self.name),
        }
        if not self._uses_gpu:
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        return Worker(
            "castguard.targets.tensorrt.builder:EngineRunner",
            (self.name, self._plugins),
            environment,
            self._options.backend_timeout,
        )

    def build(
        self,
        graph: gs.Graph,
        profiles: list[Profile],
        engine: Path,
        transform: Transform | None = None,
        for_this_gpu: bool = False,
    ) -> Built:
        """Write the engine. Raises GraphError if it is refused, or whatever `transform` raises.

        Where only a range that the user did not give is refused, the engine gets one shape.
        """

        def build(part: gs.Graph, wanted: list[Profile] = profiles) -> Built:
            return self._build(part, wanted, engine, transform, for_this_gpu)

        try:
            return build(graph)
        except GraphError as error:
            is_named = isinstance(error, errors.Refusal) and error.node
            if transform or is_named or isinstance(error, errors.Hang | errors.IncompleteProfile):
                raise
            pinned = [profiles[-1].pinned()]
            is_given = any(getattr(self._options, option) for option in SHAPE_OPTIONS)
            if not (is_given or isinstance(error, errors.Refusal) or pinned == profiles):
                with suppress(GraphError):
                    warning = _REFUSED_RANGE.format(self.name, error)
                    self.built[graph] = replace(build(graph, pinned), profile_warning=warning)
                    return self.built[graph]
            if (node := first_refused(graph, error, build, self._last_refused)) is None:
                raise
            self._last_refused = node.name
            cause = f"node {node.name!r} ({node.op}) is the first that does not build: {error}"
            raise errors.Refusal(cause, node.name) from error

    def _build(
        self,
        graph: gs.Graph,
        profiles: list[Profile],
        engine: Path,
        transform: Transform | None,
        for_this_gpu: bool,
    ) -> Built:
        options, dla = BuilderOptions.part_of(self._options), self._target.dla_settings(graph)
        settings = Settings(profiles, options, dla, self._scratch / "timing.cache", for_this_gpu)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            model, is_large = Path(folder, "model.onnx"), weight_bytes(graph) > _WORTH_MAPPING_BYTES
            save_model(_with_ranks(graph, profiles[0]), model, apart=is_large)
            if transform is not None:
                built = Builder(self.name, self._plugins).build(model, engine, settings, transform)
            else:
                with self._worker() as worker:
                    built = worker.call("build", model, engine.absolute(), settings)
        self._require_honoured(built)
        self.built[graph] = built
        return built

    def _require_honoured(self, built: Built) -> None:
        """Raise InputError if a shape option names a fixed input that is no shape tensor."""
        fixed = {port.name: port.shape for port in built.inputs if -1 not in port.shape}
        for option in SHAPE_OPTIONS:
            for name, dims in getattr(self._options, option).items():
                if fixed.get(name, dims) != dims and name not in built.profiles[0].values:
                    cause = f"{flag_of(option)} gives {name!r} {dims_text(dims)}, but it is fixed"
                    raise InputError(f"{cause} at {dims_text(fixed[name])}", "Leave it out.")

    def _build_for(self, graph: gs.Graph, seen: Profile, engine: Path) -> Built:
        """Build for the data and the shortest feed, or for the data alone if that is refused."""

        def build(sizes: Profile) -> Built:
            profiles = resolve_profiles(graph, self._options, sizes)
            # An engine that is to run has to take the data, whatever the user's profile says.
            if self.runs:
                profiles = fitted_to_data(profiles, graph, seen)
            return self.build(graph, profiles, engine, for_this_gpu=self.runs)

        if not self.shortest:
            return build(seen)
        try:
            if not (built := build(seen.joined(profile_of(self.shortest)))).profile_warning:
                return built
        except GraphError:
            # Unless the user gave a range, a single shape has been refused too.
            if not self._options.max_shapes:
                raise
        built = build(seen)
        self.shortest.clear()
        return built

    def _with_plugins(self, graph: gs.Graph) -> gs.Graph:
        return plugins.as_shipped(graph, keeping_outputs=True) if self._plugins else graph

    def begin(self, graph: gs.Graph, feeds: Iterable[Feed]) -> None:
        arguments = self._with_plugins(graph), profile_of(feeds), self._scratch / "unrun.engine"
        self._begun[graph] = self._queue.submit(self._build_for, *arguments)

    @contextmanager
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> Iterator[Loaded]:
        whole = self._with_plugins(graph)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            engine = Path(folder, "model.engine")
            if self.runs:
                built = self._build_for(whole, profile_of(feeds), engine)
            else:
                if graph not in self._begun:
                    self.begin(graph, feeds)
                built = self._begun.pop(graph).result()
            with self.open(whole, engine, built) as loaded:
                yield loaded
        self.expect_work()

    @contextmanager
    def open(self, graph: gs.Graph, engine: Path, built: Built) -> Iterator[Loaded]:
        """Prepare to run an engine that `build` made of `graph`."""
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
        with self._new_worker() as worker:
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


def describe(graph: gs.Graph, built: Built) -> str:
    parts = [f"{size_text(built.bytes)} engine"]
    layers = [
        f"{count} {kind.replace('fp', 'FP').replace('bf', 'BF').replace('int', 'INT')}"
        for kind, count in sorted(built.heavy_layers.items())
    ]
    if layers:
        parts.append(f"heavy layers {', '.join(layers)}")
    if split := [
        node.name
        for node in walk.all_nodes(graph)
        if node.op == "Clip"
        and node.outputs[0].dtype in dtypes.FLOATS
        and node.name in built.elementwise_nodes
    ]:
        parts.append(f"Clips parsed as two layers: {listed(split, 3)}")
    for name, span in built.profiles[0].values.items():
        values = " to ".join(dict.fromkeys(map(dims_text, (span.min, span.max))))
        parts.append(f"{name!r} is a shape, and may contain only {values}")
    return ", ".join(parts)
