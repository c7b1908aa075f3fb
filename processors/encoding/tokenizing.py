"""Tokenizes users' text so that none of it becomes a control token."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from jev_dataset.records.values import JsonObject

from ..ragged import offsets_of, owners

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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
# Chat models leave tokens such as <think> unflagged. Added words and runs of spaces are ordinary text.
_LOOKS_LIKE_CONTROL = re.compile(r"<.+>|\[.+\]", re.DOTALL)
_CHUNK = 1 << 19  # characters in one call; the tokenizers library takes over 100 bytes for each
_LONG = 1 << 16  # characters of a text whose middle is not tokenized
_WIDEST = 1 << 21  # characters of the widest window on its end
_MARGIN = 256  # tokens at a window's inner edge, which may differ from those of the whole text
_PERIOD = 3072  # a window starts so far into a run with no space, where repeats and groups of digits fall as before


def with_model(spec: JsonObject, model: str) -> str:
    """Return the text of a tokenizer.json, from its other keys and the text that follows its `"model":`."""
    return f'{json.dumps(spec)[:-1]},"model":{model}'


class _Accelerated:
    """Runs the optional `fastokens`, on a byte-level BPE with no added tokens, so it cannot produce a control token.

    Its ids are compared with `tokenizers` on awkward texts when it starts, and on a sample of every batch. One
    difference switches it off.
    """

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
    """Return a faster `exact`, or None if `fastokens` is missing or the tokenizer is no byte-level BPE."""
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


def flatten(lists: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.fromiter(chain.from_iterable(lists), np.int32, lengths.sum()), lengths


def _added_tokens(tokenizer: "PreTrainedTokenizerBase") -> list[tuple[int, str, bool]]:
    return [(index, token.content, token.special) for index, token in tokenizer.added_tokens_decoder.items()]


class PlainText:
    """Texts in, flat ids and each text's length out.

    Args:
        tokenizer: Any transformers tokenizer. It is not changed.
        reserved: Ids that no text may produce, beyond the tokenizer's own control tokens.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", reserved: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._added = _added_tokens(tokenizer)
        control = {*reserved, *tokenizer.all_special_ids}
        for index, token in tokenizer.added_tokens_decoder.items():
            if token.special or _LOOKS_LIKE_CONTROL.fullmatch(token.content):
                control.add(index)
        self._control = np.zeros(max([len(tokenizer), *control]) + 1, bool)
        self._control[list(control - {tokenizer.unk_token_id})] = True
        self.unknown_id = -1 if tokenizer.unk_token_id is None else tokenizer.unk_token_id
        self.backend = None
        self._fast = None
        if hasattr(tokenizer, "backend_tokenizer"):
            # The model comes last and is nearly all of the text, so it is passed on without being parsed.
            head, _, model = tokenizer.backend_tokenizer.to_str().partition(',"model":')
            spec: dict[str, Any] = {
                **json.loads(head + "}"),
                "truncation": None,
                "padding": None,
                "post_processor": None,
            }
            for token in spec["added_tokens"]:
                token["special"] = token["id"] in control
            self.backend = Tokenizer.from_str(with_model(spec, model))
            self.backend.encode_special_tokens = True
            if getattr(self.backend.model, "dropout", None):
                self.backend.model.dropout = None
            else:
                self._fast = accelerated(spec, model, self.backend, self._by_backend)

    def follows(self, tokenizer: "PreTrainedTokenizerBase") -> bool:
        """Tell whether this still fits the tokenizer, which may have been replaced or given more tokens."""
        return tokenizer is self._tokenizer and _added_tokens(tokenizer) == self._added

    @cached_property
    def vocab_size(self) -> int:
        return max(self._tokenizer.get_vocab().values()) + 1

    @property
    def control_ids(self) -> list[int]:
        """Return the tokenizer's ids that no text becomes."""
        return np.flatnonzero(self._control[: self.vocab_size]).tolist()

    @cached_property
    def text_size(self) -> int:
        """Return one more than the largest id that a text can become."""
        return int(np.flatnonzero(~self._control[: self.vocab_size])[-1]) + 1

    @cached_property
    def digest(self) -> str:
        """Return a digest of the vocabulary and of how it splits sample text, and so not of any library's way to store
        either.
        """
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        words = [re.sub("[^A-Za-z0-9]", "", token) for token, _ in vocabulary]
        ids, _ = self._by_backend([*AWKWARD, " ".join(words), "".join(words[:2000])])
        return hashlib.sha256(json.dumps([vocabulary, ids.tolist()]).encode()).hexdigest()

    def _by_backend(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self.backend is not None:
            return flatten(
                [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
            )
        if hasattr(self._tokenizer, "encode_plain"):
            return self._tokenizer.encode_plain(texts)
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return flatten([self._tokenizer.encode(text, **options) for text in texts])

    def _end(self, text: str, keep: int, last: bool) -> tuple[np.ndarray, float]:
        """Return the first or last `keep` ids of a text, and its tokens for each character there."""
        size = 4 * (keep + _MARGIN)
        while True:
            start = max(0, len(text) - size) if last else 0
            word = max(0, *(text.rfind(space, 0, start + 1) for space in " \n"))
            window = text[start - (start - word) % _PERIOD :] if last else text[:size]
            ids = self([window])[0]
            if len(ids) >= keep + _MARGIN or size >= min(len(text), max(_WIDEST, 16 * keep)):
                return ids[-keep:] if last else ids[:keep], len(ids) / len(window)
            size *= 2

    def ends(self, texts: list[str], keep: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Tokenize as a call, but a very long text gives only its first and last `keep` ids.

        The third array has each whole text's number of tokens, which for such a text is an estimate.
        """
        long = [index for index, text in enumerate(texts) if len(text) > max(_LONG, 16 * keep)]
        short = list(texts)
        for index in long:
            short[index] = ""
        ids, lengths = self(short)
        if not long:
            return ids, lengths, lengths
        parts = np.split(ids, offsets_of(lengths)[1:-1])
        whole = lengths.copy()
        for index in long:
            (head, rate), (tail, _) = (self._end(texts[index], keep, last) for last in (False, True))
            if len(head) < keep and (len(texts[index]) <= _WIDEST or np.array_equal(head, tail)):
                tail = tail[:0]  # the head is all that there is
            parts[index] = np.concatenate([head, tail])
            lengths[index] = len(parts[index])
            whole[index] = max(lengths[index], round(rate * len(texts[index])) * (len(head) == keep))
        return np.concatenate(parts), lengths, whole

    def __call__(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if len(texts) > 1 and sum(map(len, texts)) > _CHUNK:
            halves = self(texts[: len(texts) // 2]), self(texts[len(texts) // 2 :])
            return np.concatenate([ids for ids, _ in halves]), np.concatenate([lengths for _, lengths in halves])
        ids, lengths = (self._fast or self._by_backend)(texts)
        forbidden = self._control.take(ids, mode="clip")
        if not forbidden.any():
            return ids, lengths
        lists = [part.tolist() for part in np.split(ids, offsets_of(lengths)[1:-1])]
        for index in np.unique(owners(lengths)[forbidden]):
            lists[index] = [
                piece for token in lists[index] for piece in (self._spell(token) if self._control[token] else [token])
            ]
        return flatten(lists)

    def _spell(self, token: int) -> list[int]:
        """Return a control token that the vocabulary itself matched (Unigram's `<s>`), as its single characters."""
        text = self._tokenizer.convert_ids_to_tokens(token)
        if self.backend is None:
            pieces = self._tokenizer.convert_tokens_to_ids(list(text))
        else:
            pieces = [piece.id for character in text for piece in self.backend.model.tokenize(character)]
        if any(piece is None or self._control[piece] for piece in pieces):
            raise ValueError(f"this tokenizer can only write the text {text!r} as a control token")
        return pieces
