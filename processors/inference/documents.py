"""The files that describe a model and play no part in its answers: its label frequencies, its run and its card."""

from collections.abc import Mapping
from pathlib import Path

from jev_dataset.io.outputs import PathLike

from ..backbones.files import find_file
from ..encoding.frequencies import FREQUENCIES_FILE
from ..options import LOCAL, Hub

RUN_FILE, CARD, SPARE_CARD = "jev_run.json", "README.md", "README.new.md"


def read_documents(name: PathLike, hub: Hub = LOCAL) -> dict[str, str]:
    found = {file: find_file(name, file, hub) for file in (FREQUENCIES_FILE, RUN_FILE, CARD)}
    return {file: Path(path).read_text("utf-8", "replace") for file, path in found.items() if path}


def save_documents(documents: Mapping[str, str], folder: PathLike) -> None:
    """Another README that is there already stays, and the card goes beside it."""
    for file, text in documents.items():
        is_taken = file == CARD and Path(folder, file).exists() and Path(folder, file).read_bytes() != text.encode()
        Path(folder, SPARE_CARD if is_taken else file).write_text(text, encoding="utf-8")
