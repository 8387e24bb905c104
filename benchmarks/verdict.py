"""Count the false passes and false failures of the default verdict, and of `--max-error 1e-2`."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import castguard
from benchmarks.bench import Bench, Kept, Key, Table
from benchmarks.damage import DAMAGES, SCALES, Change
from benchmarks.peers import ort_float16
from castguard.base.options import Options
from castguard.graph.model_file import ModelFile
from castguard.targets.base import target_for
from castguard.verify.compare import Comparator
from castguard.verify.eval_set import DiskCache, EvalSet
from castguard.verify.evaluator import open_evaluator
from castguard.verify.meters import Outputs
from models.samples import first
from models.zoo import paths

RULES = ("default", "`--max-error 1e-2`")
PLAIN, BROKEN = "FP16 without a search", "`ocr-det` after ORT's `float16`"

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


def plain_fp16(name: str, folder: Path) -> Path:
    """What castguard's rules give on two samples, before any search and whatever its error."""
    files = paths(name)
    castguard.run(
        files.model,
        first_samples(files.calib, 2),
        folder,
        metric=lambda _: 1.0,
        converter="builtin",
        backends=["simulate"],
        verify="final",
        probes=False,
        stress="off",
        search_time=0,
        state_steps=1,
    )
    return folder / "model.onnx"


def damaged(data: EvalSet, output: str, change: Change, grade: float, index: int) -> Outputs:
    outputs = data.expected.get(index)
    return outputs | {output: change(outputs[output], grade)}


def cases_of(name: str, scratch: Path) -> Iterator[Case]:
    files = paths(name)
    real = {PLAIN: plain_fp16(name, scratch / "plain")}
    if name == "ocr-det":
        real[BROKEN] = scratch / "float16.onnx"
        onnx.save(ort_float16(str(files.model), ""), real[BROKEN])
    graph = ModelFile(files.model).graph
    target = target_for(Options(backends=["simulate"], state_steps=1))
    with open_evaluator(graph, files.test, target, scratch) as evaluator:
        data, stated = evaluator.reference.eval_sets[0], Comparator(graph, Options(max_error=1e-2))
        stated.learn_outputs(evaluator.reference.graph, [data])

        def case(kind: str, grade: float, harmful: bool | None, got: Source) -> Case:
            rules = (evaluator.comparator, stated)
            verdicts = [rule.compare_outputs(data, map(got, data.indices)) for rule in rules]
            return {
                "model": name,
                "kind": kind,
                "grade": grade,
                "harmful": harmful,
                "passed": [verdict.passed for verdict in verdicts],
                "detail": verdicts[0].worst.detail,
            }

        for kind, path in real.items():
            run = evaluator.simulator.load(ModelFile(path).graph).run
            stored = DiskCache(scratch)
            for index, outputs in zip(data.indices, data.results(run), strict=True):
                stored.put(index, outputs)
            yield case(kind, 0, kind == BROKEN, stored.get)
        for scale, place, change in DAMAGES[name]:
            for harmful, grades in zip((False, None, True), scale[1:], strict=True):
                for grade in grades:
                    got = partial(damaged, data, graph.outputs[place].name, change, grade)
                    yield case(scale.title, grade, harmful, got)


def rows(bench: Bench) -> list[Key]:
    return [(name,) for name in bench.models]


def measure(bench: Bench, key: Key, folder: Path) -> list[Case]:
    with tempfile.TemporaryDirectory() as scratch:
        return list(cases_of(key[0], Path(scratch)))


def wrong(among: list[Case], harmful: bool, rule: int) -> str:
    verdicts = [case["passed"][rule] for case in among if case["harmful"] is harmful]
    return f"{verdicts.count(harmful)} of {len(verdicts)}" if verdicts else ""


def tables(kept: Kept) -> dict[str, Table]:
    cases = [case for found in kept.values() for case in found]

    def row(title: str, grades: Iterable[str], among: list[Case]) -> list[str]:
        return [title, *grades, *(wrong(among, h, rule) for rule in (0, 1) for h in (True, False))]

    titles = {s.title: [", ".join(map(str, each)) for each in s[1:]] for s in SCALES}
    titles |= {PLAIN: ["yes", "", ""], BROKEN: ["", "", "yes"]}
    header = ["change", "harmless", "neither", "damage"]
    header += [f"{rule}: false {what}" for rule in RULES for what in ("passes", "failures")]
    kinds = {title: [case for case in cases if case["kind"] == title] for title in titles}
    body = [row(title, titles[title], among) for title, among in kinds.items() if among]
    return {"verdict": [header, *body, row("all", [""] * 3, cases)]}


def headline(kept: Kept) -> str:
    cases = [case for found in kept.values() for case in found]
    return (
        f"**The default verdict** passes {wrong(cases, True, 0)} damaged results and fails "
        f"{wrong(cases, False, 0)} harmless ones; a plain 1% limit, {wrong(cases, True, 1)} and "
        f"{wrong(cases, False, 1)}. The damage is synthetic and model-labelled, on {len(kept)} "
        "models that were at hand when the limits were chosen."
    )
