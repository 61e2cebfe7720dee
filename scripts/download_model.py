"""Fetch a model from the Hugging Face hub before an engine needs it.

An engine reports a failed download as something else, such as a tokenizer that cannot be built.
"""

import argparse
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

NEEDED = ["*.jinja", "*.json", "*.model", "*.safetensors", "*.txt"]


class DownloadFailed(Exception):
    pass


def download(model: str) -> str:
    """The folder that holds `model`, which may be a folder itself."""
    if Path(model).is_dir():
        return model
    try:
        return snapshot_download(model, allow_patterns=NEEDED)
    except Exception as error:  # the hub's client has no one class for its errors
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DownloadFailed(f"could not download {model}: {cause}") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    try:
        download(parser.parse_args().model)
    except DownloadFailed as error:
        sys.exit(f"{error}\nCheck the name and the network, or name another model or a folder.")
