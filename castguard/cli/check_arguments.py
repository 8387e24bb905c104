"""The flags of `castguard check`. Nothing heavy is imported here, so that --help is quick."""

import argparse

from castguard.cli.scan_arguments import add_calib, add_results, add_trust
from castguard.cli.shared_arguments import add_backends, add_budget


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "check",
        help="judge anyone's conversion, and name the first node at fault",
        description=(
            "Compare an FP16, BF16 or quantized CANDIDATE with its FP32 REFERENCE, "
            "and name the first node at fault."
        ),
        usage=(
            "%(prog)s REFERENCE CANDIDATE --calib DATA [options]\n"
            "       %(prog)s CANDIDATE --calib DATA --reference-outputs FILE [options]"
        ),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("reference", metavar="REFERENCE", help="the FP32 model")
    # With nargs="?", argparse would refuse a flag between the two models.
    second = parser.add_argument(
        "candidate", default=None, metavar="CANDIDATE", help="its conversion"
    )
    second.required = False
    add_calib(parser, "the default is random inputs, which prove little")
    parser.add_argument(
        "--reference-outputs",
        default=None,
        metavar="FILE",
        help="compare with these saved outputs instead: an .npz, or Polygraphy's .json",
    )
    add_trust(parser)
    add_budget(
        parser.add_argument_group("budget", "OUTPUT= limits a criterion to the outputs that match")
    )
    add_backends(parser.add_argument_group("backends"))
    results = parser.add_argument_group("results")
    results.add_argument(
        "--reproducer",
        nargs="?",
        const="",
        default=None,
        metavar="DIR",
        help="write the smallest failing subgraph with its data (default: in the output folder)",
    )
    results.add_argument(
        "--no-probes", dest="probes", action="store_false", help="skip the per-tensor measurements"
    )
    add_results(results)
