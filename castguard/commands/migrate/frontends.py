"""List the precision settings of tools that build engines themselves, which TensorRT 11 loses.

They are Polygraphy's command line, ONNX Runtime, Triton, DeepStream and Torch-TensorRT. A setting
is spelled alike in every kind of file, so it is found in the text, and is never rewritten.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from castguard.base.text import shown
from castguard.commands.migrate import advice, spellings
from castguard.commands.migrate.edits import after_on_line, before_on_line, blanked
from castguard.commands.migrate.findings import UNKNOWN_CACHE, Build, Note, Pin, Request
from castguard.commands.migrate.versions import Goal
from castguard.commands.migrate.views import markdown_code

SIGN = re.compile(
    r"(?i)polygraphy|rt_(fp16|bf16|int8)_enable|precision_mode|network-?mode|enabled_precisions"
    r"|torchtrtc"
)
_COMMENTS = r"(?<![^\s;])#(?!define).*|^[ \t@]*(;|(?i:rem) |:: ).*"
_C_COMMENTS = r"(?<![^\s;,])//.*|(?<!\S)/\*[\s*!](?s:.*?)\*/"
_LONG_STRING = re.compile(r"""(?ms)(?P<docstring>(\A\s*|:\s*\n)[ \t]*r?)?("{3}|'{3}).*?\3""")
_SAYS = r"\b(echo |unset |print\w*|log(ger|ging)?\.\w+|add_argument|help=)"
_PROSE = re.compile(rf"{_SAYS}[^>;&|]*$")
_MODEL = re.compile(r"""(?<![^\s"'=(\[,])[\w.~/][\w.~/:@+-]*\.onnx(?![\w.])""")

_QUOTE = r"""\\?["']?"""
# What stands between a key and its value: in code or a table, in Kubernetes, or in a Dockerfile.
_IS = rf"""{_QUOTE}\]?(?:\s*(?:[:?]?=(?!=)|:(?!-)|[,|]|\n\s*value:)\s*|[ \t]+(?="?\d)){_QUOTE}"""
# The C API takes the keys in one list, and the values in another.
_ORT = re.compile(
    r"(?<![\w$%])(?P<key>(?:trt_|ORT_TENSORRT_)(?i:(?P<type>fp16|bf16|int8)_enable))"
    rf'(?:{_IS}(?P<value>\w*)|"\s*\}})'
)
_READ = re.compile(r"""(?i)\b(get|getenv|pop|unsetenv)\(\s*["']$""")
_TRITON = re.compile(
    r"""precision_mode[\\"'\],;\s]*(value)?[:=][\\"'\s]*(?P<after>FP16|BF16|INT8)\b"""
    r"""|value\s*:[\\"'\s]*(?P<before>FP16|BF16|INT8)[\\"',;\s]*key\s*:[\\"'\s]*precision_mode"""
)
# The tracker numbers its modes otherwise than nvinfer does. Mode 3 takes the faster of the two.
_DEEPSTREAM_MODES = {
    "network-mode": {"1": "int8", "2": "fp16", "3": "int8"},
    "networkMode": {"1": "fp16", "2": "int8"},
}
_DEEPSTREAM = re.compile(rf"(?<![\w-])({'|'.join(_DEEPSTREAM_MODES)}){_IS}(\d)\b")
_SECTION = re.compile(r"(?m)^(?:\[.*\]|[\w-]+:)\s*$")
_TORCH = re.compile(
    r"""enabled_precisions(?:\\?["']\]?\s*[:=]|(?::[^=\n]+)?\s*\|?=(?!=)|:(?=\s*\[)"""
    r"|\.(?=add|insert|update))\s*(?P<value>[^\n{\[(,]*(?:[{\[(][^}\])]*)?)"
    r"|torchtrtc\b(?P<command>(?:.*\\\r?\n)*.*)"
)
_TORCH_VARIABLE = re.compile(r"(?!None|enabled_precisions|set\($)[({\[\s]*\w")
_TORCH_TYPES = {
    "fp16": r"(?i)\bk?(half|float16|fp?16)\b",
    "bf16": r"(?i)\b(bfloat16|bf16)\b",
    "int8": r"(?i)\bk?(int8|i8|char)\b",
    "fp8": r"(?i)\b(float8\w*|fp?8)\b",
    "fp32": r"(?i)\bk?(float(32)?|fp?32)\b",
}
# A command goes on after a continuation or a comma, and in lines that have only arguments.
_POLYGRAPHY = re.compile(
    r"""(?i:polygraphy)(?:\.exe)?(?:[\s"',\\\]})-]|args:|\[)+(?P<tool>run|convert|debug|template)\b"""
    r"""(?:[\\^`,][ \t]*\r?\n|\n(?=\s*(?:f?["']?--|- +\S+\s*\n|- +\S+\s*\Z))|[^\n;|&])*"""
)
_POLYGRAPHY_FLAG = re.compile(r"(?<![\w])--(?:(fp16|bf16|int8|fp8)(?![\w-])|[$%{])")
_OTHER_COMMAND = re.compile(
    rf"((?i:trt_?exec|polygraphy\W+\w|python|torchrun|\.(py|sh)\b)|{_SAYS})"
    r"([\\,][ \t\r]*\n|[^\n;&|])*"
)
_TYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# A setting's name, the next step, its build, and the precisions that it asks for.
_Setting = tuple[str, str, Build, list[str]]


def lost_settings(text: str, language: str, path: Path, goal: Goal) -> Iterator[Note]:
    """Yield a note, with its build, for each setting that asks a tool for a lower precision."""
    code = _code_in(text, language)
    settings = [*_polygraphy(code, is_program=language in ("python", "c++"))]
    # These go on working for as long as their TensorRT has weak typing.
    if not goal.has_weak_typing:
        settings += [*_onnx_runtime(code), *_triton(code, path), *_deepstream(code, path)]
        settings += _torch_tensorrt(code)
    for name, next_step, build, precisions in settings:
        at, build.requests = build.offset, list(map(Request, precisions))
        is_written = re.search(r">|\btee\b", after_on_line(code, at))
        if build.is_converted or (_PROSE.search(before_on_line(code, at)) and not is_written):
            continue
        if build.uses_dla and goal.keeps_dla:
            yield Note(at, advice.DLA_PROBLEM, advice.DLA)
        else:
            asked = " or ".join(dict.fromkeys(map(str.upper, precisions)))
            yield Note(at, f"{name} gives no {asked} on TensorRT 11", next_step, build)


def _code_in(text: str, language: str) -> str:
    """Return the text with its comments, docstrings and prose blanked out."""
    if language == "markdown":
        text = markdown_code(text)
    if language == "python":
        text = _LONG_STRING.sub(
            lambda s: blanked(s[0], "(?s).+") if s["docstring"] is not None else s[0], text
        )
    else:
        text = blanked(text, _C_COMMENTS)
    return blanked(text, _COMMENTS)


def _only_model(code: str) -> str | None:
    models = set(_MODEL.findall(code))
    return models.pop() if len(models) == 1 else None


def _setting(code: str, key: str) -> str:
    """Return the value of a key in a config, or nothing."""
    found = re.search(rf"""(?<![\w-])(?:{key}){_IS}([^"'\r\n]*)""", code)
    return found[1].strip() if found else ""


def _is_on(code: str, key: str) -> bool:
    return bool(re.match(r"(?i)(1|true)\b", _setting(code, key)))


def _beside(config: Path, name: str) -> str | None:
    """Return the path, for the working folder, of a file that a config names from its own."""
    if not name or re.search(r"[$%{]", name):
        return None
    return shown(Path(os.path.normpath(config.parent / name)))


def _onnx_runtime(code: str) -> Iterator[_Setting]:
    uses_dla = _is_on(code, "trt_dla_enable|ORT_TENSORRT_DLA_ENABLE")
    for found in _ORT.finditer(code):
        is_off = (found["value"] or "").lower() in ("0", "false", "none")
        if not (is_off or _READ.search(before_on_line(code, found.start()))):
            build = Build(found.start(), _only_model(code), uses_dla=uses_dla)
            yield f"ONNX Runtime's `{found['key']}`", advice.ORT, build, [found["type"].lower()]


def _triton(code: str, path: Path) -> Iterator[_Setting]:
    for found in _TRITON.finditer(code):
        build = Build(found.start(), uses_dla=_is_on(code, """trt_dla_enable["'\\s,]+value"""))
        if path.suffix == ".pbtxt":
            name = _setting(code, "default_model_filename") or "model.onnx"
            versions = (int(p.name) for p in path.parent.glob("*") if p.name.isdecimal())
            build.model = _beside(path, f"{max(versions, default=1)}/{name}")
        # TF-TRT and other vendors' runtimes have a key of this name too.
        if path.suffix == ".pbtxt" or re.search("execution_?[aA]ccelerator", code):
            precision = (found["after"] or found["before"]).lower()
            yield "Triton's `precision_mode`", advice.ORT, build, [precision]


def _deepstream(code: str, path: Path) -> Iterator[_Setting]:
    for found in _DEEPSTREAM.finditer(code):
        # One file can have several sections, each with a model.
        before, after = _SECTION.split(code[: found.start()]), _SECTION.split(code[found.end() :])
        section, precision = before[-1] + after[0], _DEEPSTREAM_MODES[found[1]].get(found[2])
        if not precision or _is_on(section, "strongly-typed"):
            continue
        build = Build(found.start(), _beside(path, _setting(section, "onnx-file|onnxFile")))
        build.uses_dla = _is_on(section, "enable-dla")
        cache = _setting(section, "int8-calib-file|calibrationTableFile")
        build.calibration_cache = _beside(path, cache)
        layers = re.findall(r"([^;]+):(\w+):\w+", _setting(section, "layer-device-precision"))
        build.pins = [Pin(name.strip(), kind) for name, kind in layers]
        yield f"DeepStream's `{found[1]}`", advice.DEEPSTREAM, build, [precision]


def _torch_tensorrt(code: str) -> Iterator[_Setting]:
    if _is_on(code, "use_explicit_typing|enable_autocast"):
        return
    for found in _TORCH.finditer(code):
        if (value := found["value"]) is None:
            value = " ".join(re.findall(r"(?:-p|--enable-precision)[ =]+(\S+)", found["command"]))
        # The types may be in a variable, whose own line is listed if it has the setting's name.
        names = set(re.findall(r"(?<![.:\w])\w+(?![.:\w])", value)) - {"enabled_precisions"}
        given = (re.findall(rf"\b{name}\b(?:\s*=|\.add).*", code) for name in sorted(names))
        value += " ".join(line for lines in given for line in lines)
        types = [name for name, pattern in _TORCH_TYPES.items() if re.search(pattern, value)]
        # Where they come from elsewhere, FP16 is the likely one.
        is_unknown = not types and _TORCH_VARIABLE.match(found["value"] or "")
        if lower := ["fp16"] if is_unknown else [name for name in types if name != "fp32"]:
            yield "Torch-TensorRT's `enabled_precisions`", advice.TORCH, Build(found.start()), lower


def _polygraphy(code: str, is_program: bool) -> Iterator[_Setting]:
    # The flags outside of any command, which may reach one through a variable or a function.
    rest = _OTHER_COMMAND.sub("", _POLYGRAPHY.sub("", code))
    loose = list(filter(None, _POLYGRAPHY_FLAG.findall(rest)))
    for command in _POLYGRAPHY.finditer(code):
        text = command[0]
        is_open = is_program or re.search(r"[$%]", text)
        may_build = command["tool"] != "run" or "--trt" in text or "--onnxrt" not in text
        # A flag that is computed is most likely FP16.
        precisions = [name or "fp16" for name in _POLYGRAPHY_FLAG.findall(text)]
        precisions += loose if is_open and may_build else []
        if precisions:
            build = _polygraphy_build(command, code)
            yield "Polygraphy's precision flag", advice.POLYGRAPHY, build, precisions


def _polygraphy_build(command: re.Match[str], code: str) -> Build:
    words = re.sub(r"""["']|,\s|\\\s|\s-(?=\s)""", " ", command[0])
    options = dict(re.findall(r"(--[\w-]+)=?((?:(?!\s-).)*)", words, re.S))
    model = found[0] if (found := _MODEL.search(words)) else _only_model(code)
    build = Build(command.start(), model, uses_dla="--use-dla" in options)
    for cache in options.get("--calibration-cache", "").split()[:1]:
        build.calibration_cache = UNKNOWN_CACHE if re.search("[$%{]", cache) else cache
    for name, kind in re.findall(r"(\S+):(\w+)", options.get("--layer-precisions", "")):
        build.pins.append(Pin(name, _TYPE_NAMES.get(kind, kind)))
    for end in ("min", "opt", "max"):
        shapes = re.findall(r"(\S+):\[([\d, ]+)\]", options.get(f"--trt-{end}-shapes", ""))
        value = ",".join(f"{name}:{'x'.join(re.findall(r'[0-9]+', dims))}" for name, dims in shapes)
        if spellings.SHAPES.fullmatch(value):
            build.shapes[f"--{end}Shapes"] = value
    return build
