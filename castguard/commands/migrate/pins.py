"""Take out the types pinned on single layers, and keep them as exclusions."""

import re

from castguard.commands.migrate import advice
from castguard.commands.migrate.api import Program, constant, data_type
from castguard.commands.migrate.findings import EVERY_NODE, FLOAT_TYPES, QUANTIZED, Pin
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.tree import JUMPS, RETURNS, AstNode, Use

_SETTERS = {"precision": "=", "compute_precision": "=", "set_output_type": "call"}
_RESETS = ("reset_precision", "reset_output_type")
PIN_NAMES = (*_SETTERS, *_RESETS, "precision_is_set", "output_type_is_set")
# On these, a pinned type is the conversion that the layer was added for.
_CONVERTING_LAYERS = ("add_identity", "add_cast", "add_quantize", "add_dequantize", "add_fill")
_OPS = {
    "SOFTMAX": "(Log)?Softmax",
    "NORMALIZATION": "(Layer|Instance|Group)Normalization",
    "REDUCE": "Reduce.*|Global.*Pool",
    "CONVOLUTION": "Conv",
    "DECONVOLUTION": "ConvTranspose",
    "MATRIX_MULTIPLY": "MatMul|Gemm",
    "ELEMENTWISE": "Add|Sub|Mul|Div|Pow|Max|Min|Sum",
    "UNARY": "Exp|Log|Sqrt|Reciprocal|Abs|Neg|Sin|Cos|Erf",
    "ACTIVATION": "Relu|LeakyRelu|Sigmoid|HardSigmoid|Tanh|Elu|Selu|Softplus|Clip|Gelu",
    "POOLING": "MaxPool|AveragePool",
    "SCALE": "BatchNormalization",
    "RESIZE": "Resize",
    "GRID_SAMPLE": "GridSample",
    "EINSUM": "Einsum",
    "TOPK": "TopK",
}
_NAME_TESTS = {"startswith": "^{}", "starts_with": "^{}", "endswith": "{}$", "ends_with": "{}$"}
_EVERY_INDEX = r"range\((\s*[\w.]+\.num_layers\s*|len\(\w*net\w*\))\)|= 0;.*getNbLayers\(\);"

_Choices = list[tuple[str, bool]]  # Each is a pattern, and whether it is one of op types.


def is_surely_layer(program: Program, use: Use) -> bool:
    """Whether the owner is known to be a layer. `x.precision = y` alone does not show that."""
    if use.role is not None:
        return use.role == "layer"
    is_named = program.is_named_like(use.owner, "layer")
    if not use.arguments:
        return use.name in _RESETS and is_named
    is_likely = is_named or program.also_uses(use, "set_output_type") or _makers(use, "get_layer")
    is_common_word = program.is_python and use.name == "precision"
    return bool(data_type(use.arguments[-1]) and (is_likely or _makers(use) or not is_common_word))


def _makers(use: Use, prefix: str = "add_") -> list[Use]:
    """Return the calls that made a layer, if their names have this prefix."""
    return [v.use for v in use.owner.values() if v.use and v.use.name.startswith(prefix)]


def pin_advice(use: Use) -> str:
    return advice.CAST if use.name == "set_output_type" or _makers(use) else advice.PIN


def rewrite_pins(rewrite: Rewrite) -> None:
    for use in rewrite.uses:
        if use.name in PIN_NAMES and is_surely_layer(rewrite.program, use):
            if use.name in _RESETS and use.action == "call":
                rewrite.delete(use)
            elif _SETTERS.get(use.name) == use.action and use.arguments:
                _take_out(rewrite, use)


def _take_out(rewrite: Rewrite, use: Use) -> None:
    kind, added = data_type(use.arguments[-1]) or "mixed", _makers(use)
    if added:
        converts = any(maker.name in _CONVERTING_LAYERS for maker in added)
        if kind in ("fp32", *FLOAT_TYPES) and not converts and rewrite.delete(use):
            todo = f"this layer was pinned to {kind.upper()}; cast its inputs if they differ."
            for maker in added:
                rewrite.leave_todo(maker.node, todo)
    elif kind in ("fp32", *FLOAT_TYPES, *QUANTIZED, "mixed") and rewrite.delete(use):
        choices, is_exact = _chosen_layers(use)
        for build in rewrite.builds.served_by(use.node) if kind != "mixed" else ():
            build.pins += [Pin(pattern, kind, by_op) for pattern, by_op in choices]
        if not is_exact or kind == "mixed":
            problem = f"{use.node.quoted} is dropped, and no pattern says exactly what it pinned"
            rewrite.findings.note(use.node.start, problem, advice.EXCLUDE)


def _chosen_layers(use: Use) -> tuple[_Choices, bool]:
    """Return patterns for the layers that reach a pin, and whether they match no others."""
    if not (loops := use.node.around("loop")):
        return [], False
    whole = next((each for each in loops if _visits_every_layer(each, use)), None)
    loop = whole or loops[-1]
    skips = not whole or bool(loop.find("other", *JUMPS, *RETURNS))
    if not (arms := list(filter(loop.contains, use.node.around("arm")))):
        return ([], False) if skips else ([(EVERY_NODE, False)], True)
    tests = [arm.test for arm in arms if arm.test]
    choices = next(filter(None, (_matches(test, use.owner) for test in tests)), [])
    is_only_test = len(arms) == len(tests) == 1 and not tests[0].find("binary", "and")
    return choices, bool(choices) and is_only_test and not skips


def _visits_every_layer(loop: AstNode, use: Use) -> bool:
    is_direct = use.role == "layer" and any(each.parent is loop for each in use.owner.definitions)
    header = loop.text.removesuffix(loop.children[-1].text)
    return is_direct or bool(re.search(_EVERY_INDEX, header))


def _matches(test: AstNode, layer: AstNode) -> _Choices:
    """Return patterns that cover the layers which pass a test. Empty if it is not understood."""
    match test.bare.kind, test.bare.value, test.bare.children:
        case "binary", "and", [left, right]:
            return _matches(left, layer) or _matches(right, layer)
        case "binary", "or", sides:
            first, second = (_matches(side, layer) for side in sides)
            return first + second if first and second else []
        case "binary", "==" | "in", [left, right] if _reads(left, layer, "type"):
            kinds = [str(constant(option, "LayerType")) for option in _options(right)]
            return [(_OPS[kind], True) for kind in kinds] if set(kinds) <= set(_OPS) else []
        case "binary", "in", [part, name] if not name.elements():
            return _named(name, part, ".*{}.*", layer)
        case "binary", "==" | "in", [name, options]:
            return _named(name, options, "^{}$", layer)
        case "binary", "!=", [AstNode(use=Use(name="find", arguments=[part]) as use), end]:
            return _named(use.owner, part, ".*{}.*", layer) if end.value == "npos" else []
        case "call", _, [AstNode(value="any"), AstNode(value="GeneratorExp") as generator]:
            is_unfiltered = len(generator.children[-1].children) == 1
            return _matches(generator.children[0], layer) if is_unfiltered else []
        case "call", _, [AstNode(value=method, children=[name]), part] if method in _NAME_TESTS:
            return _named(name, part, _NAME_TESTS[method], layer)
    return []


def _named(name: AstNode, given: AstNode, form: str, layer: AstNode) -> _Choices:
    value, *others = name.values()
    folded = value.use.owner if value.use and value.use.name in ("lower", "upper") else None
    options = _options(given)
    is_literal = all(option.kind == "string" for option in options)
    if others or not is_literal or not _reads(folded or value, layer, "name"):
        return []
    if form == "^{}$" and not folded:
        return [(option.value, False) for option in options]
    start = "(?i)" if folded else ""
    return [(start + form.format(re.escape(option.value)), False) for option in options]


def _options(node: AstNode) -> list[AstNode]:
    return [value for item in node.elements() or [node] for value in item.values()]


def _reads(node: AstNode, layer: AstNode, attribute: str) -> bool:
    value, *others = node.values()
    if value.callee in ("string", "string_view") and value.arguments:
        value = value.arguments[0]
    if others or not (use := value.use) or use.name != attribute:
        return False
    return use.owner.values() == layer.values() or use.owner.bare.text == layer.bare.text
