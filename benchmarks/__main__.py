"""Measure the published figures, and write them into docs/benchmarks.md and README.md.

Each row is kept under --out, so an interrupted run goes on where it stopped, and several commands
can run at once. The exit status is 1 if a row could not be measured, or shows a fault.
"""

import argparse
import logging
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock

from benchmarks import pages
from benchmarks.bench import Bench, Key, measure_row, section_named
from models.zoo import ZOO

log = logging.getLogger("benchmarks")

# The README's figures, in the order in which they run: accuracy judges what time converted.
HEADLINE = ("time", "accuracy", "verdict")
SECTIONS = (
    *HEADLINE,
    *("scale", "quantize", "rapidocr", "kernels", "estimate", "engines", "conformance", "record"),
    *("gpu", "gpu-speed"),
)


def run(bench: Bench, name: str, keys: Sequence[Key]) -> bool:
    """Measure the rows that are not kept, and say whether all is well."""
    is_well = True
    for count, key in enumerate(keys, 1):
        label = f"{name} {count}/{len(keys)} {'.'.join(key)}"
        try:
            if bench.record(name, key).exists():
                row = bench.kept(name)[key]
            else:
                # A fresh process: a crash costs one row, and a timed command's peak memory starts
                # from its parent's size.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    row = pool.submit(measure_row, bench, name, key).result()
        except Exception:
            log.exception("%s: not measured", label)
            is_well = False
            continue
        log.info("%s: %.300s", label, row)
        is_well &= not (isinstance(row, dict) and row.get("fault"))
    return is_well


def publish(bench: Bench, docs: Path, readme: Path) -> None:
    """Write the kept rows. A table that has none stays, and one that the page lacks is printed."""
    with FileLock(bench.out / "pages.lock"):
        found = {name: kept for name in SECTIONS if (kept := bench.kept(name))}
        tables = (
            table for n, kept in found.items() for table in section_named(n).tables(kept).items()
        )
        blocks = {name: pages.markdown(rows) for name, rows in tables if rows[1:]}
        for name in pages.write(docs, blocks):
            print(f"<!-- figures: {name} -->\n\n{blocks[name]}\n\n<!-- end -->")
        lines = {n: section_named(n).headline(found[n]) for n in HEADLINE if n in found}
        pages.write(readme, {name: f"- {line}" for name, line in lines.items() if line})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"{', '.join(SECTIONS)}; default: the first 3",
    )
    add("--models", nargs="+", choices=ZOO, default=list(ZOO), metavar="NAME", help="of the zoo")
    add("--rows", nargs="+", default=["*"], metavar="GLOB", help="only these, as in 'nodes-*'")
    add("--skip", nargs="+", default=[], metavar="GLOB", help="not these rows, as in '*.default'")
    add("--list", action="store_true", help="name the chosen rows, and measure nothing")
    add("--again", action="store_true", help="discard the chosen rows first")
    add("--write", action="store_true", help="only write the pages, from the kept rows")
    add("--timeout", type=float, default=Bench.timeout, help="seconds for one conversion")
    add("--out", type=Path, default=Bench.out, help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    bench = Bench(arguments.out, arguments.models, arguments.timeout)

    def matches(key: Key, globs: list[str]) -> bool:
        return any(fnmatchcase(".".join(key), glob) for glob in globs)

    chosen = {
        name: [
            key
            for key in section_named(name).rows(bench)
            if matches(key, arguments.rows) and not matches(key, arguments.skip)
        ]
        for name in ([] if arguments.write else arguments.sections or HEADLINE)
    }
    if not (arguments.write or any(chosen.values())):
        parser.error("that leaves no row; --list names a section's rows")
    for name, keys in chosen.items():
        for key in keys:
            if arguments.list:
                print(name, ".".join(key))
            elif arguments.again:
                bench.record(name, key).unlink(missing_ok=True)
    if arguments.list:
        return 0
    results = [run(bench, name, keys) for name, keys in chosen.items()]
    publish(bench, Path("docs/benchmarks.md"), Path("README.md"))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
