"""Downloads from the Hugging Face Hub, with failures that say what to do next."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from models.errors import ZooError


@contextmanager
def _fetching(hub_id: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    # The clients raise OSError, ValueError or their HTTP library's own types for one outage.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ZooError(
            f"could not fetch {hub_id} ({type(error).__name__}: {cause}); "
            "check the connection and the HF_* variables, then run again"
        ) from error


def download(hub_id: str, filename: str) -> Path:
    """Return the cached copy of one file."""
    with _fetching(hub_id):
        return Path(hf_hub_download(hub_id, filename))


def load(loader: Any, hub_id: str, **options: Any) -> Any:
    """Load a tokenizer, feature extractor or model through a transformers class."""
    with _fetching(hub_id):
        return loader.from_pretrained(hub_id, **options)


def load_model(loader: Any, hub_id: str, **options: Any) -> Any:
    """Load a model in FP32, with attention spelled out as plain operators."""
    model, report = load(
        loader,
        hub_id,
        dtype="float32",
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    # transformers fills gaps with random weights, and such an export still matches PyTorch.
    if missing := sorted(report["missing_keys"]):
        raise ZooError(
            f"{hub_id} gave no value for {len(missing)} weights, such as {missing[0]}; "
            "install the tested version of transformers"
        )
    return model.eval()
