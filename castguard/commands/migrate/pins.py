"""Take out the types pinned on single layers, and keep them as exclusions."""

import re

from castguard.commands.migrate import advice
from castguard.commands.migrate.api import Api, Use
from castguard.commands.migrate.findings import EVERY_NODE, FLOAT_TYPES, QUANTIZED, Pin
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.tree import JUMPS, RETURNS, AstNode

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

_Choices = list[tuple[str, bool]]  # Each is a pattern, and whether it is one of op types.


def is_surely_layer(api: Api, use: Use) -> bool:
    """Whether the owner is known to be a layer. `x.precision = y` alone does not show that."""
    if (role := api.role(use.owner)) is not None:
        return role == "layer"
    if not use.arguments:
        return use.name in _RESETS and api.is_named_like(use.owner, "layer")
    if api.data_type(use.arguments[-1]) is None:
        return False
    if not api.program.is_python or use.name != "precision":
        return True
    is_likely = api.is_named_like(use.owner, "layer") or api.also_uses(use, "set_output_type")
    return is_likely or bool(_makers(api, use, "add_", "get_layer"))


def _makers(api: Api, use: Use, *prefixes: str) -> list[Use]:
    """Return the calls that made a layer, if their names have one of these prefixes."""
    calls = (api.use(value) for value in api.names.values(use.owner))
    return [call for call in calls if call and call.name.startswith(prefixes)]


class Pins:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite, self._api, self._names = rewrite, rewrite.api, rewrite.names

    def run(self) -> None:
        for use in self._rewrite.uses:
            if use.name not in PIN_NAMES or not is_surely_layer(self._api, use):
                continue
            if use.name in _RESETS and use.action == "call":
                self._rewrite.delete(use)
            elif _SETTERS.get(use.name) == use.action and use.arguments:
                self._take_out(use)

    def _take_out(self, use: Use) -> None:
        kind = self._api.data_type(use.arguments[-1])
        added = _makers(self._api, use, "add_")
        is_float = kind in ("fp32", *FLOAT_TYPES)
        if added and (not is_float or any(maker.name in _CONVERTING_LAYERS for maker in added)):
            return
        if not (is_float or kind in (*QUANTIZED, "mixed", None)) or not self._rewrite.delete(use):
            return
        for maker in added:
            todo = f"this layer was pinned to {str(kind).upper()}; cast its inputs if they differ."
            self._rewrite.leave_todo(maker.node, todo)
        if not added:
            self._record(use, kind)

    def _record(self, use: Use, kind: str | None) -> None:
        choices, is_exact = self._chosen_layers(use)
        if kind not in ("mixed", None):
            for build in self._rewrite.builds.served_by(use.node):
                build.pins += [Pin(pattern, str(kind), by_op) for pattern, by_op in choices]
        if not is_exact or kind in ("mixed", None):
            pin = self._rewrite.program.quoted(use.node)
            problem = f"{pin} is dropped, and no pattern says exactly what it pinned"
            self._rewrite.findings.note(use.node.start, problem, advice.EXCLUDE)

    def _chosen_layers(self, use: Use) -> tuple[_Choices, bool]:
        """Return patterns for the layers that reach a pin, and whether they match no others."""
        loops = [outer for outer in use.node.ancestors() if outer.kind == "loop"]
        if not loops:
            return [], False
        whole = next((each for each in loops if self._visits_every_layer(each, use)), None)
        loop = whole or loops[-1]
        skips = not whole or bool(loop.find("other", *JUMPS, *RETURNS))
        arms = [arm for arm in use.node.ancestors() if arm.kind == "arm" and loop.contains(arm)]
        if not arms:
            return ([], False) if skips else ([(EVERY_NODE, False)], True)
        tests = [part for arm in arms for test in arm.children[:-1] for part in _conjuncts(test)]
        choices = next(filter(None, (self._matches(test, use.owner) for test in tests)), [])
        return choices, bool(choices) and len(arms) == len(tests) == 1 and not skips

    def _visits_every_layer(self, loop: AstNode, use: Use) -> bool:
        header = self._rewrite.program.text[loop.start : loop.children[-1].start]
        is_counted = re.search(r"range\(\s*[\w.]+\.num_layers\s*\)|= 0;.*getNbLayers\(\);", header)
        is_bound = any(assign.parent is loop for assign in self._names.definitions(use.owner))
        is_direct = is_bound and self._api.role(use.owner) == "layer"
        return bool(is_counted or is_direct or re.search(r"range\(len\(\w*net\w*\)\)", header))

    def _matches(self, test: AstNode, layer: AstNode) -> _Choices | None:
        test = test.bare
        if test.matches("binary", "or"):
            left, right = (self._matches(child, layer) for child in test.children)
            return None if left is None or right is None else left + right
        if test.matches("binary", "==", "in"):
            left_side, right_side = test.children
            if self._reads(left_side, layer, "type"):
                kinds = [self._names.constant(v, "LayerType") for v in self._options(right_side)]
                return [(_OPS[str(k)], True) for k in kinds] if set(kinds) <= set(_OPS) else None
            if test.value == "==" or self._names.elements(right_side):
                return self._named(left_side, right_side, "^{}$", layer)
            return self._named(right_side, left_side, ".*{}.*", layer)
        if test.matches("binary", "!=") and test.children[1].value == "npos":
            search = self._api.use(test.children[0])
            if search and search.name == "find" and len(search.arguments) == 1:
                return self._named(search.owner, search.arguments[0], ".*{}.*", layer)
        if test.kind == "call" and len(test.arguments) == 1:
            callee, argument = test.children[0], test.arguments[0]
            if callee.matches("name", "any") and argument.matches("other", "GeneratorExp"):
                is_unfiltered = len(argument.children[-1].children) == 1
                return self._matches(argument.children[0], layer) if is_unfiltered else None
            if callee.kind == "member" and callee.value in _NAME_TESTS:
                return self._named(callee.children[0], argument, _NAME_TESTS[callee.value], layer)
        return None

    def _named(self, name: AstNode, given: AstNode, form: str, layer: AstNode) -> _Choices | None:
        value, *others = self._names.values(name)
        use = self._api.use(value)
        is_folded = use is not None and use.name in ("lower", "upper")
        options = self._options(given)
        if others or not self._reads(use.owner if use and is_folded else value, layer, "name"):
            return None
        if any(option.kind != "string" for option in options):
            return None
        start = "(?i)" if is_folded else ""
        if form == "^{}$" and not is_folded:
            return [(option.value, False) for option in options]
        return [(start + form.format(re.escape(option.value)), False) for option in options]

    def _options(self, node: AstNode) -> list[AstNode]:
        items = self._names.elements(node) or [node]
        return [value for item in items for value in self._names.values(item)]

    def _reads(self, node: AstNode, layer: AstNode, attribute: str) -> bool:
        value, *others = self._names.values(node)
        if value.callee in ("string", "string_view") and value.arguments:
            value = value.arguments[0]
        use = self._api.use(value)
        if others or not use or use.name != attribute:
            return False
        values, source = self._names.values, self._rewrite.program.source
        return values(use.owner) == values(layer) or source(use.owner.bare) == source(layer.bare)


def pin_advice(api: Api, use: Use) -> str:
    is_conversion = use.name == "set_output_type" or _makers(api, use, "add_")
    return advice.CAST if is_conversion else advice.PIN


def _conjuncts(test: AstNode) -> list[AstNode]:
    if test.bare.matches("binary", "and"):
        return [part for child in test.bare.children for part in _conjuncts(child)]
    return [test]
