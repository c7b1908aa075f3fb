"""The optional `fastokens` package, where it gives the same ids as `tokenizers` for a fraction of the work.

It is given a byte-level BPE with no added tokens, so it cannot produce a control token. Its ids are compared with
`tokenizers` on awkward texts when it starts, and on a sample of every batch; one difference switches it off.
"""

import json
import os
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from jev_dataset.records.values import JsonObject

Encode = Callable[[list[str]], tuple[np.ndarray, np.ndarray]]
WORTH_STARTING = 0.5  # building it takes about as long as tokenizing a text this share of its tokenizer.json in size
_CHECK_ONE_IN = 64
# Part of `PlainText.digest`, which encoded data sets store: never change these.
AWKWARD = [
    "",
    " ",
    "a  b \n\n c\t\r\n",
    "It's 12345.6, I'LL ſay",
    "e\u0301 日本語 😀\u200d🔥 ٣½",
    "\x00\x85\xa0\u2028 x",
    "a" * 300,
]
_started_in: int | None = None


def with_model(spec: JsonObject, model: str) -> str:
    """Return the text of a tokenizer.json, from its other keys and the text that follows its `"model":`."""
    return f'{json.dumps(spec)[:-1]},"model":{model}'


class _Accelerated:
    def __init__(self, spec: dict[str, Any], model: str, normalize: Callable[[str], str] | None, exact: Encode) -> None:
        self._spec = with_model({**spec, "added_tokens": [], "normalizer": None}, model)
        self._normalize = normalize
        self._exact = exact
        self._checks = AWKWARD + [token["content"] for token in spec["added_tokens"][:64]]
        self._backend: Any = None
        self._characters = 0
        self._off = False

    def _encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self._normalize:
            texts = [text if text.isascii() else self._normalize(text) for text in texts]
        ids, offsets = self._backend.encode_batch_flat(texts)
        return np.frombuffer(ids, "<i4"), np.diff(np.frombuffer(offsets, "<i8"))

    def __call__(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        global _started_in
        self._characters += sum(map(len, texts))
        too_little = self._characters < WORTH_STARTING * len(self._spec)
        # Its threads do not survive a fork, so a child of a process that used it would wait for them forever.
        if self._off or too_little or _started_in not in (None, os.getpid()):
            return self._exact(texts)
        sample = texts[_CHECK_ONE_IN // 2 :: _CHECK_ONE_IN]
        try:
            if self._backend is None:
                import fastokens

                _started_in = os.getpid()
                sample = sample + self._checks
                self._backend = fastokens.Tokenizer.from_json_str(self._spec)
            if all(map(np.array_equal, self._encode(sample), self._exact(sample))):
                return self._encode(texts)
            warnings.warn("fastokens gave other ids than tokenizers, so it is switched off.", stacklevel=2)
        except (ValueError, RuntimeError):  # a tokenizer or a text that it does not support
            pass
        self._off = True
        return self._exact(texts)


def accelerated(spec: dict[str, Any], model: str, backend: Tokenizer, exact: Encode) -> Encode | None:
    """Return a faster `exact`, or None if `fastokens` is missing or the tokenizer is not of the kind
    described above.
    """
    suits = (
        type(backend.model).__name__ == "BPE"
        and not backend.model.byte_fallback
        and '"ByteLevel"' in json.dumps(spec["pre_tokenizer"])
        and spec["normalizer"] in (None, {"type": "NFC"})
        and all(token["special"] for token in spec["added_tokens"])
    )
    if not suits or find_spec("fastokens") is None:
        return None
    return _Accelerated(spec, model, backend.normalizer.normalize_str if spec["normalizer"] else None, exact)
