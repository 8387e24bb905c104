"""trtexec commands in each kind of file."""

import shlex

import pytest

from castguard.commands.cli.main import build_parser
from castguard.commands.migrate.edits import applied
from castguard.commands.migrate.migration import MIGRATIONS
from castguard.commands.migrate.versions import Goal

T, S = "trtexec --onnx=m.onnx", "--stronglyTyped"


def migrate(language, text, version=(11, 0)):
    findings = MIGRATIONS[language](text, goal=Goal(version))
    return applied(text, findings.edits), findings


def runs(text, **options):
    lines = [
        line for build in migrate("shell", text, **options)[1].builds for line in build.run_lines()
    ]
    return [build_parser().parse_args(shlex.split(line)[1:]) for line in lines]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("language", "before", "after"),
    [
        ("shell", f"{T} --noTF32", f"{T} {S} --noTF32"),
        ("shell", f"{T} \\\n  --fp16 \\\n  --calib='a b' \\\n  --verbose\nls", f"{T} \\\n  {S} \\\n  --verbose\nls"),
        ("shell", f"{T} {S} \\\n  --fp16 \\\n  --int8\nls", f"{T} {S}\nls"),
        ("shell", "trtexec --loadEngine=e --fp16 | x --fp16", "trtexec --loadEngine=e | x --fp16"),
        ("shell", f"sudo /a/{T} --best --inputIOFormats=fp32:chw,fp32:hwc", f"sudo /a/{T} {S} --inputIOFormats=chw,hwc"),
        ("shell", f'docker run i sh -c "cd a; {T} --fp16"', f'docker run i sh -c "cd a; {T} {S}"'),
        ("shell", f"out=$({T} --fp16 2>&1)", f"out=$({T} {S} 2>&1)"),
        ("shell", 'X=/a/trtexec\nF="--fp16 -v"\n"$X" --onnx=m $F', f'X=/a/trtexec\nF="-v"\n"$X" --onnx=m {S} $F'),
        ("shell", f'A=(\n  -v # so\n  --bf16\n)\n{T} "${{A[@]}}"', f'A=(\n  -v # so\n)\n{T} {S} "${{A[@]}}"'),
        ("shell", f'C="{T}"\nC="$C --fp16"\nsh -c "$C"', f'C="{T} {S}"\nC="$C"\nsh -c "$C"'),
        ("make", "F := --fp16 -v\na:\n\t@$(TRTEXEC) --onnx=$< $(F)", f"F := -v\na:\n\t@$(TRTEXEC) --onnx=$< {S} $(F)"),
        ("make", f"a:\n\t-{T} \\\n\t--fp16 \\\n\t--int8; ls", f"a:\n\t-{T} \\\n\t{S}; ls"),
        ("docker", f"RUN {T} \\\n  # so\n  --fp16 \\\n  --int8 \\\n && ls", f"RUN {T} \\\n  # so\n  {S} \\\n && ls"),
        ("docker", 'CMD ["trtexec", "--fp16", "--onnx=m", "--int8"]', f'CMD ["trtexec", "--onnx=m", "{S}"]'),
        ("make", f"a: F += --fp16 -v\na:\n\t{T} $(F)", f"a: F += -v\na:\n\t{T} {S} $(F)"),
        ("shell", f"run_and_log {T} --fp16", f"run_and_log {T} {S}"),
        ("docker", 'CMD ["trtexec", "--onnx=m"]', f'CMD ["trtexec", "--onnx=m", "{S}"]'),
        ("yaml", f"run: |\n  {T} --fp16\n  x --fp16", f"run: |\n  {T} {S}\n  x --fp16"),
        ("yaml", f"run: >\n  {T}\n  --fp16\n  --int8\n\n  x --fp16", f"run: >\n  {T}\n  {S}\n\n  x --fp16"),
        ("yaml", f"- '{T} --fp16'  # é\n- x --fp16", f"- '{T} {S}'  # é\n- x --fp16"),
        ("yaml", "command: [trtexec]\nargs:\n- --fp16\n- --onnx=m\n- --int8", f"command: [trtexec]\nargs:\n- --onnx=m\n- {S}"),
        ("yaml", "command:\n  - trtexec\n  - --onnx=m", f"command:\n  - trtexec\n  - --onnx=m\n  - {S}"),
        ("shell", f"FLAG=--fp16\n{T} $FLAG", f"FLAG=\n{T} {S} $FLAG"),
        ("windows", f'set A=-v --fp16\nSET "B=--int8 -v"\n{T} %A% %B%', f'set A=-v\nSET "B=-v"\n{T} {S} %A% %B%'),
        ("windows", f"set A=-v --fp16\n{T} !A!", f"set A=-v\n{T} {S} !A!"),
        ("make", "a:\n\t$(Q)$(TRTEXEC) --onnx=m --best", f"a:\n\t$(Q)$(TRTEXEC) --onnx=m {S}"),
        ("make", f"a:\n\t$(foreach m,$(M),{T} --fp16;)", f"a:\n\t$(foreach m,$(M),{T} {S};)"),
        ("make", f"X := $(shell {T} --fp16)", f"X := $(shell {T} {S})"),
        ("yaml", f"command: [trtexec, {S}]\nimage: x\nargs: [--int8]", f"command: [trtexec, {S}]\nimage: x\nargs: []"),
        ("yaml", f"command: [trtexec, {S}, --fp16]\nargs:\n  - --int8\nb: 1", f"command: [trtexec, {S}]\nargs:\nb: 1"),
        ("yaml", "command: [trtexec, --onnx=m]\nargs:\n- -v", f"command: [trtexec, --onnx=m, {S}]\nargs:\n- -v"),
        ("yaml", "command:\n- trtexec\nargs: [--onnx=m]", f"command:\n- trtexec\nargs: [--onnx=m, {S}]"),
        ("yaml", "command: [trtexec]\nargs:\n- --onnx=m", f"command: [trtexec]\nargs:\n- --onnx=m\n- {S}"),
        ("markdown", f"<code>{T} --fp16</code>", f"<code>{T} {S}</code>"),
        ("markdown", f"<pre><code>ls\n{T} \\\n --fp16\n</code></pre>", f"<pre><code>ls\n{T} \\\n {S}\n</code></pre>"),
        ("shell", f"{T} {S} --fp16 >log 2>&1 --int8; ls", f"{T} {S} >log 2>&1 ; ls"),
        ("shell", f"F=--fp16\necho $F\n{T} ${{F:-}}", f"F=\necho $F\n{T} {S} ${{F:-}}"),
        ("markdown", f"It's `{T} --fp16`, with --fp16.", f"It's `{T} {S}`, with --fp16."),
        ("markdown", "```\n$ trtexec --onnx=<a b> \\\n  --fp16\n```", f"```\n$ trtexec --onnx=<a b> \\\n  {S}\n```"),
        ("markdown", f"`{T}\xa0--fp16`", f"`{T}\xa0{S}`"),
        ("markdown", f"Run:\n\n    {T} --fp16", f"Run:\n\n    {T} {S}"),
        ("markdown", f"> ```sh\n> {T} \\\n> --fp16 \\\n> --int8\n> ```", f"> ```sh\n> {T} \\\n> {S}\n> ```"),
        ("windows", "a\\trtexec.exe --onnx=m ^\n  --fp16 ^\n  --int8", f"a\\trtexec.exe --onnx=m ^\n  {S}"),
    ],
)  # fmt: skip
def test_commands(language, before, after, line_end):
    before, after = (f"{text}\n".replace("\n", line_end) for text in (before, after))
    result, findings = migrate(language, before)
    assert (result, findings.notes) == (after, [])
    assert migrate(language, after)[0] == after


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("shell", f'# {T} --fp16\necho "{T} --fp16"\necho {T} --fp16\ncat <<E\n{T} --fp16\nE'),
        ("shell", "python b.py --trtexec /a/trtexec --fp16\ntrtexec --help\ntrtexec-like --fp16"),
        ("shell", "docker run --name trtexec image python a.py --fp16"),
        ("yaml", f"name: {T} --fp16\nneeds: [trtexec, lint]"),
        (
            "markdown",
            f"trtexec lost --fp16, so `trtexec --fp16` fails.\n```python\n{T} --fp16\n```",
        ),
    ],
)
def test_look_alikes(language, text):
    result, findings = migrate(language, f"{text}\n")
    assert (result, findings.notes) == (f"{text}\n", [])


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("shell", f"{T} --$PRECISION"),
        ("shell", f"for p in --fp16 --int8; do {T} $p; done"),
        ("shell", f"P=${{1:---fp16}}\n{T} $P"),
        ("shell", f"P=--fp16\n{T} $P\nother $P"),
        ("shell", f'P=--fp16\n{T} "$P"'),
        ("shell", f"export P=--fp16\n{T} $P"),
        ("shell", f'b() {{ {T} "$@"; }}\nb --fp16'),
        ("shell", f'sh -c "{T} --calib="$C'),
        ("shell", f'echo "{T} --fp16" > job.sh'),
        ("shell", f"P=--fp16\n{T} $P\n{T} $P --useDLACore=0"),
        ("shell", f"P=--fp16\nexport P\n{T} $P"),
        ("shell", f": ${{P:=--fp16}}\n{T} $P"),
        ("shell", f'C="{T} {S}"\n$C\nC="other --fp16"\n$C'),
        ("shell", f'C="{T} && other --fp16"\neval $C'),
        ("shell", f'declare -A P=([h]="--fp16")\n{T} ${{P[$k]}}'),
        ("shell", f"pick() {{ echo --fp16; }}\n{T} $(pick)"),
        ("shell", f'set -- --fp16\n{T} "$@"'),
        ("shell", f"A=--fp16\n{T} $A$B"),
        ("shell", '"$TOOL" --saveEngine=e --fp16'),
        ("make", f"a:\n\t$(call log,{T} --fp16)"),
        ("make", f"a:\n\t$(call build,--fp16)\ndefine build\n\t{T} $(1)\nendef"),
        ("docker", f"ENV FLAGS --int8\nRUN {T} $FLAGS"),
        ("docker", 'ENTRYPOINT ["trtexec", "--onnx=m"]\nUSER a\nCMD ["--fp16"]'),
        ("shell", f'F="--fp16"\nif [ -n "$F" ]; then {T} $F; fi'),
        ("shell", f'F="--fp16"\n{T} $F ${{F:+--verbose}}'),
        ("shell", "./retry.sh trtexec --fp16"),
        ("windows", f'$a = @(\n  "--fp16",\n  "-v"\n)\n& {T} @a'),
        ("windows", f'$env:F = "--fp16"\n& {T} $env:F'),
        ("make", f"a:\n\t{T} $(if $(HALF),--fp16)"),
        ("make", f"A-B = --fp16\na:\n\t{T} $(strip $(A-B))"),
        ("yaml", f"flags: --fp16\nrun: {T} ${{{{ flags }}}}"),
    ],
)
def test_a_command_with_a_flag_out_of_reach_is_listed_and_stays(language, text):
    result, findings = migrate(language, f"{text}\n")
    assert result == f"{text}\n" and findings.notes


def test_the_run_line_keeps_pins_and_shapes():
    (run,) = runs(
        "M='a $b.onnx'\ntrtexec --onnx=\"$M\" --fp16 --int8 --maxShapes=x:4x3 "
        '--layerPrecisions="/a b":fp32,n*:fp16,*:fp16 --layerOutputTypes=c:fp16+fp32'
    )
    assert (run.model, run.precision, run.quantize) == ("a $b.onnx", "fp16", "int8")
    assert (run.exclude, run.no_quantize) == (["/a b", "c"], ["^n.*$"])
    assert run.max_shapes == {"x": (4, 3)}


def test_typed_formats_and_four_bits_are_listed():
    text = f"{T} --fp16 --int4 --inputIOFormats=fp16:chw --outputIOFormats=fp16:chw"
    result, findings = migrate("shell", text)
    assert result == f"{T} {S} --inputIOFormats=chw --outputIOFormats=chw"
    assert ["--io-type" in note.advice for note in findings.notes] == [False, True, True]
    assert runs(text)[0].low_precision_io


def test_call_is_a_wrapper_too():
    assert migrate("windows", f"call {T} --fp16 %*")[0] == f"call {T} {S} %*"


def test_dla_waits_for_11_4_1():
    text = f"{T} --useDLACore=0 --fp16"
    result, findings = migrate("shell", text)
    assert result == text and "11.4.1" in findings.notes[0].advice
    assert migrate("shell", text, version=(11, 4, 1))[0] == f"{T} --useDLACore=0 {S}"
    assert runs(text, version=(11, 4, 1))[0].target == "dla-orin"
