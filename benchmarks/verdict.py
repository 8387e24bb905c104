"""Count the false passes and false failures of the default verdict, and of `--max-error 1e-2`."""

import copy
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

import castguard
from benchmarks.bench import Bench, Kept, Key, Table
from benchmarks.damage import DAMAGES, ENDINGS, RUNNING_MEAN, SCALES, WITH_STATE, Change, Ending
from benchmarks.peers import ort_float16
from castguard.base.options import Options
from castguard.data.samples import open_samples, read_inputs
from castguard.graph.model_file import ModelFile
from castguard.runtime.batching import Run
from castguard.runtime.session import Session
from castguard.targets.base import target_for
from castguard.verify.compare import Comparator
from castguard.verify.eval_set import DiskCache
from castguard.verify.evaluator import open_evaluator
from castguard.verify.meters import Outputs
from models.samples import first
from models.zoo import ZOO, paths

RULES = ("default", "`--max-error 1e-2`")
PLAIN, BROKEN = "FP16 without a search", "`ocr-det` after ORT's `float16`"
ENDED = ", with an ending"
KEPT, STALLED = "a running mean, by default", "a running mean in FP16"
# Choose no limit by the cases of these models.
HELD_OUT = list(ZOO)[1::2]

# Without the stress test, one gives NaN on loud sound and the other's confidence is 0.09 off on
# quiet sound. So plain FP16 is not harmless for them.
_NEED_STRESS = ("wake-mel", "pitch")
_PREFIX = "ending/"
_QUICK: dict[str, Any] = {
    "converter": "builtin",
    "backends": ["simulate"],
    "verify": "final",
    "probes": False,
    "stress": "off",
}

# A model, a kind of damage and its grade, whether that is `harmful` (None for neither), and for
# each rule whether it `passed`.
Case = dict[str, Any]
# A sample's outputs, by its index.
Source = Callable[[int], Outputs]


def first_samples(data: Path, count: int) -> Any:
    if data.is_dir():
        return [dict(np.load(path)) for path in sorted(data.iterdir())[:count]]
    feed = dict(np.load(data))
    return first(count, feed) if len(set(map(len, feed.values()))) == 1 else feed


def plain_fp16(model: Path, data: Path, folder: Path) -> Path:
    """What castguard's rules give on two samples, before any search and whatever its error."""
    castguard.run(
        model,
        first_samples(data, 2),
        folder,
        criteria=[castguard.Custom(lambda *_: True, output=".")],
        search_time=0,
        state_steps=1,
        **_QUICK,
    )
    return folder / "model.onnx"


def with_ending(model: onnx.ModelProto, text: str) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The graph of this text as a model, and `model` with it after its first output."""
    ending = onnx.helper.make_model(
        onnx.parser.parse_graph(f"ending {text}"),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
    joined, renamed = copy.deepcopy(model), onnx.compose.add_prefix(ending, _PREFIX).graph
    joined.graph.node.append(
        onnx.helper.make_node("Identity", [model.graph.output[0].name], [f"{_PREFIX}x"])
    )
    joined.graph.node.extend(renamed.node)
    joined.graph.input.extend(renamed.input[1:])
    del joined.graph.output[:]
    joined.graph.output.extend(renamed.output)
    return ending, joined


def cases_of(name: str, scratch: Path, ending: Ending | None = None) -> Iterator[Case]:
    """The model's cases, or those of the model with this `ending`."""
    files, path = paths(name), paths(name).model
    graph = base = ModelFile(path).graph
    if ending:
        text = f"(float[] x) => ({ending.type}[] y) {{ {ending.nodes} }}"
        alone, joined = with_ending(onnx.load(path), text)
        onnx.save(joined, path := scratch / "joined.onnx")
        graph, tail = ModelFile(path).graph, Session(ModelFile(alone).graph)
    real = {
        PLAIN + ENDED * bool(ending): plain_fp16(
            path, files.calib, scratch / f"plain{bool(ending)}"
        )
    }
    if name == "ocr-det":
        real[BROKEN] = scratch / "float16.onnx"
        onnx.save(ort_float16(str(files.model), ""), real[BROKEN])
    target = target_for(Options(backends=["simulate"], state_steps=1))
    with open_evaluator(graph, files.test, target, scratch) as evaluator:
        data, stated = evaluator.reference.eval_sets[0], Comparator(graph, Options(max_error=1e-2))
        stated.learn_outputs(evaluator.reference.graph, [data])

        def stored(run: Run) -> DiskCache:
            cache = DiskCache(scratch)
            for index, outputs in zip(data.indices, map(run, data.feeds()), strict=True):
                cache.put(index, outputs)
            return cache

        def case(kind: str, grade: float, harmful: bool | None, got: Source) -> Case:
            rules = (evaluator.comparator, stated)
            verdicts = [rule.compare_outputs(data, map(got, data.indices)) for rule in rules]
            passed = [verdict.passed for verdict in verdicts]
            return _case(name, kind, grade, harmful, passed, verdicts[0].worst.detail)

        def damaged(output: str, change: Change, grade: float, index: int) -> Outputs:
            outputs = sound.get(index)
            values = change(outputs[output], grade)
            return (
                {f"{_PREFIX}y": tail.run({"x": values})["y"]}
                if ending
                else outputs | {output: values}
            )

        for kind, converted in real.items():
            run = evaluator.simulator.load(ModelFile(converted).graph).run
            yield case(kind, 0, None if name in _NEED_STRESS else kind == BROKEN, stored(run).get)
        sound = stored(Session(base).run) if ending else data.expected
        for scale, place, change in ending.damages if ending else DAMAGES[name]:
            for harmful, grades in zip((False, None, True), scale[1:], strict=True):
                for grade in grades:
                    got = partial(damaged, base.outputs[place].name, change, grade)
                    yield case(scale.title, grade, harmful, got)


def state_cases(name: str, scratch: Path) -> Iterator[Case]:
    """The model before a running mean, whose update is in FP32 and then in FP16."""
    files = paths(name)
    graph = ModelFile(files.model).graph
    feeds, run = (
        list(open_samples(read_inputs(files.test, graph, scratch), graph.inputs, 1, None)),
        Session(graph).run,
    )
    mean = np.mean([next(iter(run(feed).values())) for feed in feeds], 0)
    onnx.save(with_ending(onnx.load(files.model), RUNNING_MEAN)[1], path := scratch / "mean.onnx")
    data = [feed | {f"{_PREFIX}mean": mean} for feed in feeds]
    for kind, include in ((KEPT, []), (STALLED, [f"{_PREFIX}update"])):
        reports = [
            castguard.run(
                path, data, scratch / "state", include=include, max_error=limit, **_QUICK
            ).report
            for limit in (None, 1e-2)
        ]
        yield _case(
            name,
            kind,
            0,
            bool(include),
            [r.passed and r.gained for r in reports],
            reports[0].verdict,
        )


def _case(
    model: str, kind: str, grade: float, harmful: bool | None, passed: list[bool], detail: str
) -> Case:
    return {
        "model": model,
        "kind": kind,
        "grade": grade,
        "harmful": harmful,
        "passed": passed,
        "detail": detail,
    }


def rows(bench: Bench) -> list[Key]:
    return [(name,) for name in bench.models]


def measure(bench: Bench, key: Key, folder: Path) -> list[Case]:
    (name,) = key
    with tempfile.TemporaryDirectory() as path:
        cases = list(cases_of(name, scratch := Path(path)))
        cases += cases_of(name, scratch, ENDINGS[name]) if name in ENDINGS else ()
        return [*cases, *(state_cases(name, scratch) if name in WITH_STATE else ())]


def wrong(among: list[Case], harmful: bool, rule: int) -> str:
    verdicts = [case["passed"][rule] for case in among if case["harmful"] is harmful]
    return f"{verdicts.count(harmful)} of {len(verdicts)}" if verdicts else ""


def halves(kept: Kept) -> tuple[list[Case], list[Case]]:
    """The cases of the models that were held out, and those of the others."""
    cases = [case for found in kept.values() for case in found]
    return [c for c in cases if c["model"] in HELD_OUT], [
        c for c in cases if c["model"] not in HELD_OUT
    ]


def tables(kept: Kept) -> dict[str, Table]:
    held_out, others = halves(kept)
    columns = [(held_out, 0), (held_out, 1), (others, 0)]

    def row(title: str, grades: Iterable[str], kinds: Container[str]) -> list[str]:
        chosen = (
            ([case for case in cases if case["kind"] in kinds], rule) for cases, rule in columns
        )
        return [title, *grades, *(wrong(c, h, rule) for c, rule in chosen for h in (True, False))]

    titles = {s.title: [", ".join(map(str, each)) for each in s[1:]] for s in SCALES}
    titles |= {kind: ["yes", "", ""] for kind in (PLAIN, PLAIN + ENDED, KEPT)}
    titles |= {kind: ["", "", "yes"] for kind in (STALLED, BROKEN)}
    header = ["change", "harmless", "neither", "damage"]
    rules = (*RULES, "default, other half")
    header += [f"{rule}: false {what}" for rule in rules for what in ("passes", "failures")]
    body = [row(title, grades, [title]) for title, grades in titles.items()]
    return {"verdict": [header, *(r for r in body if any(r[4:])), row("all", [""] * 3, titles)]}


def headline(kept: Kept) -> str:
    cases, _ = halves(kept)
    return (
        f"**The default verdict** passes {wrong(cases, True, 0)} damaged results and fails "
        f"{wrong(cases, False, 0)} harmless ones; a plain 1% limit, {wrong(cases, True, 1)} and "
        f"{wrong(cases, False, 1)}. The damage is synthetic and model-labelled, on the "
        f"{len({case['model'] for case in cases})} models that were held out when the limits were "
        "last changed."
    )
