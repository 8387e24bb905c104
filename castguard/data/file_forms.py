"""Single data files: NumPy's, Polygraphy's JSON, and ONNX's TensorProto."""

import base64
import codecs
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import ijson
import onnx
from google.protobuf.message import DecodeError

from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.files import require_file
from castguard.base.text import one_line
from castguard.data.in_memory import plain_array, read_entries
from castguard.data.stored import (
    UNNAMED,
    DataRecord,
    DataSet,
    StoredArray,
    index_npy,
    index_npz,
    read_npy,
    spooled,
)

FORMS = (
    "Use an .npz, an .npy, Polygraphy's .json, a folder of them, a data loader script, "
    "or `castguard record -o DIR -- python app.py`."
)
_RECORD = (
    "Only your application knows how they are prepared, so record what it feeds the model: "
    "`castguard record -o DIR -- python app.py`, then --calib DIR. Or give --calib a script "
    "whose load_data() yields {input name: array}."
)
_TORCH = (
    "Loading a pickle can run code, so convert it yourself: "
    "numpy.savez('calib.npz', INPUT=torch.load(FILE).numpy())."
)
_RAW = (
    "Raw bytes have no shape or type. Add them: "
    "numpy.savez('calib.npz', INPUT=numpy.fromfile(FILE, 'float32').reshape(SHAPE))."
)
# How to get from files that castguard does not read to data that it does.
NEXT_STEPS = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"), _RECORD),
    **dict.fromkeys((".ppm", ".wav", ".flac", ".mp3", ".mp4", ".txt", ".jsonl", ".csv"), _RECORD),
    **dict.fromkeys((".pt", ".pth", ".pkl"), _TORCH),
    **dict.fromkeys((".bin", ".raw", ".dat"), _RAW),
}
# An array of NumPy's greatest rank, 64, inside Polygraphy's deepest wrapping.
_DEEPEST_JSON = 80


def read_file(path: Path, names: Sequence[str], scratch: Path) -> DataSet:
    require_file(path, "data file")
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return DataSet([DataRecord(str(path), index_npz(path))])
    if suffix == ".npy":
        return DataSet([DataRecord(str(path), {UNNAMED: index_npy(path)})])
    if suffix == ".pb":
        return DataSet([DataRecord(str(path), {UNNAMED: read_tensor_proto(path, scratch)[1]})])
    if suffix == ".json":
        return read_entries(_json_feeds(path), names, str(path), scratch)
    cause = f"the data file {path} is of a kind that castguard does not read"
    raise InputError(cause, NEXT_STEPS.get(suffix, FORMS))


def read_tensor_proto(path: Path, scratch: Path) -> tuple[str, StoredArray]:
    """Return the name, which may be empty, and the values of a serialized TensorProto."""
    require_file(path, "data file")
    try:
        proto = onnx.TensorProto.FromString(path.read_bytes())
        if proto.external_data or proto.data_location:
            raise ValueError("its values lie in another file")
        values = plain_array(path.name, onnx.numpy_helper.to_array(proto))
    except (DecodeError, ValueError, TypeError, LookupError) as error:
        cause = f"{path} is truncated or is not an ONNX tensor ({one_line(error, 120)})"
        raise InputError(cause, "Write it again with onnx.save_tensor.") from error
    return proto.name, spooled(values, scratch)


def json_items(file: IO[bytes], prefix: str) -> Iterator[Any]:
    """Yield what `ijson.items` does, but raise JSONError where the nesting is too deep.

    ijson keeps a path for each level, so its memory grows with the square of the depth.
    """

    def shallow(events: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        depth = 0
        for event in events:
            if event[0] in ("start_array", "start_map"):
                depth += 1
            elif event[0] in ("end_array", "end_map"):
                depth -= 1
            if depth > _DEEPEST_JSON:
                raise ijson.JSONError(f"it nests more than {_DEEPEST_JSON} levels deep")
            yield event

    yield from ijson.items(ijson.parse(shallow(ijson.basic_parse(file, use_float=True))), prefix)


def _json_feeds(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            head = file.read(4096)
            start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
            file.seek(start)
            prefix = "" if head[start:].lstrip().startswith(b"{") else "item"
            for number, feed in enumerate(json_items(file, prefix)):
                if not isinstance(feed, Mapping):
                    cause = f"entry {number} of {path} is not a mapping from input names to arrays"
                    raise InputError(cause, "Give a list of such mappings.")
                yield {name: json_array(name, value, path) for name, value in feed.items()}
    except (ijson.JSONError, ValueError) as error:
        cause = f"{path} is truncated or is not Polygraphy's JSON ({one_line(error, 120)})"
        raise InputError(cause, "Write it again with `polygraphy run --save-inputs`.") from error


def json_array(name: str, value: Any, path: Path) -> Array:
    """Decode nested lists, or the .npy file that Polygraphy embeds, without unpickling."""
    if not isinstance(value, Mapping):
        return plain_array(name, value)
    if not isinstance(value.get("array"), str):
        cause = f"{name!r} in {path} is not a NumPy array"
        raise InputError(cause, "Save the inputs as NumPy arrays; castguard never unpickles.")
    return read_npy(io.BytesIO(base64.b64decode(value["array"], validate=True)), path, name)
