"""What --quantize asks of a run's options, and the error that a run may have by default."""

from castguard.errors import InputError
from castguard.options import DEFAULT_MAX_ERROR, Options
from castguard.precision import modelopt

# Q/DQ takes FP16 scales and FP8 from this opset on.
OPSET = 19
_QUANTIZED_MAX_ERROR = 1e-1


def default_max_error(options: Options) -> float:
    return _QUANTIZED_MAX_ERROR if options.quantize else DEFAULT_MAX_ERROR[options.precision]


def check_quantize(options: Options) -> None:
    if options.quantize is None:
        return
    if options.precision != "fp16":
        raise InputError(
            f"--quantize keeps the rest of the model in FP16, not {options.precision}",
            "Leave --precision out.",
        )
    if options.opset is not None and options.opset < OPSET:
        raise InputError(
            f"Q/DQ has no FP16 scales in opset {options.opset}", f"Give --opset {OPSET} or more."
        )
    if modelopt.installed_version() is None:
        raise InputError(
            "--quantize needs ModelOpt, which is not installed",
            'Install castguard with its "autocast" extra.',
        )
