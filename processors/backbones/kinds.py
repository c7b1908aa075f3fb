"""What a folder, a Hub id or a URL holds."""

import os
from enum import Enum

from jev_dataset.io.outputs import PathLike

from ..options import LOCAL, Hub
from .files import find_file

PROCESSOR_FILE = "jev_processor.json"
ENSEMBLE_FILE = "jev_ensemble.json"


class Kind(Enum):
    """Each value is the file that tells the kind. The first one found decides."""

    DECISION_MODEL = PROCESSOR_FILE
    EXPORT = "jev_export.json"
    ENSEMBLE = ENSEMBLE_FILE
    SENTENCE_ENCODER = "modules.json"
    LANGUAGE_MODEL = "config.json"
    SERVER = "a URL"
    UNKNOWN = "none of those"


OURS = (Kind.DECISION_MODEL, Kind.EXPORT, Kind.ENSEMBLE)


def is_url(name: PathLike) -> bool:
    return os.fspath(name).lower().startswith(("http://", "https://"))


def kind_of(name: PathLike, hub: Hub = LOCAL) -> Kind:
    if is_url(name):
        return Kind.SERVER
    kinds = () if os.path.isfile(name) else (kind for kind in Kind if kind.value.endswith(".json"))
    is_export = all(os.path.isfile(os.path.join(name, file)) for file in ("model.onnx", "labels.json"))  # of any age
    return next(
        (kind for kind in kinds if find_file(name, kind.value, hub)), Kind.EXPORT if is_export else Kind.UNKNOWN
    )
