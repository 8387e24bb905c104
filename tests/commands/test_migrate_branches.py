"""Random nests of branches must do the same after migration, apart from setting flags."""

import itertools
import random
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from castguard.commands.migrate.edits import applied
from castguard.commands.migrate.migration import MIGRATIONS
from castguard.commands.migrate.versions import Goal

PROGRAMS = 40
TESTS = [
    "a",
    "b",
    "not a",
    "a or b",
    "m == 1",
    "m != 2",
    "seen(9)",
    "GATE",
    "not GATE",
    "GATE and a",
]
TESTS += ["a and GATE", "b or not GATE", "(a or b) and GATE", "seen(8) and not GATE", "a or GATE"]


def migrated(language, text):
    result = applied(text, MIGRATIONS[language](text, goal=Goal()).edits)
    assert not MIGRATIONS[language](result, goal=Goal()).edits
    assert not re.search("FP16|[fF]ast", result)
    return result


def statement(rng, depth):
    """None sets a flag, a number is recorded, and a list holds the arms of an `if`."""
    if not depth or rng.random() < 0.4:
        return rng.choice([None, None, rng.randrange(100)])
    tests = rng.choices(TESTS, k=rng.randint(1, 3)) + [None] * rng.randint(0, 1)
    return [(test, [statement(rng, depth - 1) for _ in range(rng.randint(1, 2))]) for test in tests]


def as_python(rng, item, indent):
    if not isinstance(item, list):
        call = "config.set_flag(trt.BuilderFlag.FP16)" if item is None else f"seen({item})"
        return f"{indent}{call}{rng.choice(['', '  # why'])}\n"
    text = ""
    for index, (test, body) in enumerate(item):
        header = f"{'elif' if index else 'if'} {test}" if test else "else"
        text += f"{indent}{header.replace('GATE', 'builder.platform_has_fast_fp16')}:"
        if not any(isinstance(part, list) for part in body) and rng.random() < 0.3:
            text += (
                " " + "; ".join(as_python(rng, p, "").split("#")[0].strip() for p in body) + "\n"
            )
        else:
            inner = indent + rng.choice(["  ", "    "])
            text += rng.choice(["\n", "  # so\n"]) + "".join(as_python(rng, p, inner) for p in body)
    return text


def python_trace(text):
    trace, scope = [], {}
    exec(text.removeprefix("import tensorrt as trt\n"), scope)
    scope["trt"] = SimpleNamespace(BuilderFlag=SimpleNamespace(FP16=0))
    scope["seen"] = lambda number: trace.append(number) or len(trace) % 2
    fake = SimpleNamespace(platform_has_fast_fp16=True, set_flag=lambda flag: None)
    for inputs in itertools.product([0, 1], [0, 1], [1, 2]):
        trace.append(inputs)
        scope["build"](fake, fake, *inputs)
    return trace


def test_python_branches_keep_their_meaning():
    for seed in range(PROGRAMS):
        rng = random.Random(seed)
        body = "".join(as_python(rng, statement(rng, 2), "    ") for _ in range(2))
        text = f"import tensorrt as trt\ndef build(builder, config, a, b, m):\n{body}"
        assert python_trace(migrated("python", text)) == python_trace(text), text


def as_cpp(rng, item):
    def gap():
        return rng.choice([" ", " ", "\n  ", "\n    ", " // why\n", " /* so */ "])

    if not isinstance(item, list):
        return "config->setFlag(BuilderFlag::kFP16);" if item is None else f"seen({item});"
    text = ""
    for index, (test, body) in enumerate(item):
        test = test and test.replace("not ", "!").replace("and", "&&").replace("or", "||")
        inner = gap().join(as_cpp(rng, part) for part in body)
        # Braces are left out even where an `else` then pairs with an inner `if`.
        if len(body) > 1 or rng.random() < 0.3:
            inner = f"{{{gap()}{inner}{gap()}}}"
        header = " ".join(["else"] * bool(index) + [f"if ({test})"] * bool(test))
        text += (gap() if index else "") + header + gap() + inner
    return text.replace("GATE", "builder->platformHasFastFp16()")


CPP_MOCK = """#include <cstdio>
enum class BuilderFlag { kFP16 };
struct IBuilder { bool platformHasFastFp16() { return true; } void setFlag(BuilderFlag) {} } fake;
using Build = void(IBuilder*, IBuilder*, bool, bool, int);
int count;
bool seen(int number) { std::printf("%d ", number); return ++count % 2; }
void run(Build* build) {
    for (int i = 0; i < 8; ++i) { count = 0; build(&fake, &fake, i & 1, i & 2, 1 + i / 4); std::printf("| "); }
    std::puts("");
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_cpp_branches_keep_their_meaning(tmp_path):
    functions = []
    for seed in range(PROGRAMS):
        rng = random.Random(seed)
        body = "\n".join(as_cpp(rng, statement(rng, 3)) for _ in range(2))
        text = f"void NAME(IBuilder* builder, IBuilder* config, bool a, bool b, int m) {{\n{body}\n}}\n"
        functions += [text, migrated("c++", text)]
    source = CPP_MOCK + "".join(f.replace("NAME", f"f{i}") for i, f in enumerate(functions))
    source += f"int main() {{ {''.join(f'run(f{i});' for i in range(len(functions)))} }}"
    subprocess.run(
        ["g++", "-w", "-xc++", "-", "-o", tmp_path / "run"], input=source.encode(), check=True
    )
    traces = subprocess.check_output([tmp_path / "run"], text=True).splitlines()
    assert len(traces) == len(functions)
    for index in range(0, len(traces), 2):
        assert traces[index] == traces[index + 1], "\n".join(functions[index : index + 2])
