"""NumPy arrays inside a JSON file. A model's folder then holds no pickle, and no tensor file but its weights."""

import base64
from typing import Any

import numpy as np


def to_json(values: np.ndarray, dtype: str) -> dict[str, Any]:
    return {"dtype": dtype, "shape": values.shape, "base64": base64.b64encode(values.astype(dtype).tobytes()).decode()}


def from_json(saved: dict[str, Any]) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(saved["base64"]), saved["dtype"]).reshape(saved["shape"]).copy()
    except ValueError as error:
        raise TypeError(error) from None
