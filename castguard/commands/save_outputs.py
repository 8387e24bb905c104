"""--save-outputs: one model's results as the next model's calibration data."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from castguard.base.errors import InputError, suggest
from castguard.base.files import atomic_write
from castguard.data.samples import Samples
from castguard.runtime.batching import Feed
from castguard.verify.eval_set import EvalSet


def check_destination(path: Path, renames: Mapping[str, str], names: Sequence[str]) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"--save-outputs would overwrite {path}", "Remove it, or name a new file or folder."
        )
    for name in renames:
        if name not in names:
            raise InputError(
                f"--save-as names {name!r}, which is no input or output", suggest(name, names)
            )


def save_outputs(
    path: Path, renames: Mapping[str, str], samples: Samples, eval_set: EvalSet
) -> None:
    """Write the reference's outputs with each sample's own data: one .npz, or a folder of them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as staged:
        if path.suffix == ".npz":
            write_npz(staged, _stacked(list(_feeds(renames, samples, eval_set)), samples))
        else:
            staged.mkdir()
            for index, feed in enumerate(_feeds(renames, samples, eval_set)):
                write_npz(staged / f"{index:05}.npz", feed)


def _feeds(renames: Mapping[str, str], samples: Samples, eval_set: EvalSet) -> Iterator[Feed]:
    for index, feed in enumerate(samples.with_unused_arrays()):
        arrays = feed | eval_set.expected.get(index)
        plain = {
            n: v for n, v in arrays.items() if isinstance(v, np.ndarray) and not v.dtype.hasobject
        }
        yield {n: v for n, v in plain.items() if n not in renames} | {
            renames[n]: plain[n] for n in renames if n in plain
        }


def _stacked(feeds: list[Feed], samples: Samples) -> Feed:
    if len(feeds) == 1:
        return feeds[0]
    was_batched = any(layout.on_batch_axis for layout, _ in samples.places)
    stacked = {}
    for name, first in feeds[0].items():
        try:
            join = np.concatenate if was_batched and first.ndim else np.stack
            stacked[name] = join([feed[name] for feed in feeds])
        except (ValueError, KeyError) as error:
            cause = f"the shape of {name!r} differs between samples, so one .npz cannot hold it"
            raise InputError(cause, "Give --save-outputs a folder.") from error
    return stacked


def write_npz(path: Path, arrays: Feed) -> None:
    # Not numpy.savez, which would take an array named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)
