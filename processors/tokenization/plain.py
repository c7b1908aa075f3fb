"""Tokenizes users' text so that none of it becomes a control token."""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from ..ragged import offsets_of, owners
from .fast import AWKWARD, accelerated, with_model

# Chat models leave tokens such as <think> unflagged. Added words and runs of spaces are ordinary text.
_LOOKS_LIKE_CONTROL = re.compile(r"<.+>|\[.+\]", re.DOTALL)


def flatten(lists: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.fromiter(chain.from_iterable(lists), np.int32, lengths.sum()), lengths


class PlainText:
    """Texts in, flat ids and each text's length out.

    Args:
        tokenizer: Any transformers tokenizer. It is not changed.
        reserved: Ids that no text may produce, beyond the tokenizer's own control tokens.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, reserved: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        control = {*reserved, *tokenizer.all_special_ids}
        for index, token in tokenizer.added_tokens_decoder.items():
            if token.special or _LOOKS_LIKE_CONTROL.fullmatch(token.content):
                control.add(index)
        self._control = np.zeros(max([len(tokenizer), *control]) + 1, bool)
        self._control[list(control - {tokenizer.unk_token_id})] = True
        self.backend, self._fast = None, None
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

    @cached_property
    def digest(self) -> str:
        """Of the vocabulary and of how it splits sample text, and so not of any library's way to store either."""
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        words = [re.sub("[^A-Za-z0-9]", "", token) for token, _ in vocabulary]
        ids, _ = self._by_backend([*AWKWARD, " ".join(words), "".join(words[:2000])])
        return hashlib.sha256(json.dumps([vocabulary, ids.tolist()]).encode()).hexdigest()

    def _by_backend(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self.backend is not None:
            return flatten([found.ids for found in self.backend.encode_batch_fast(texts, add_special_tokens=False)])
        if hasattr(self._tokenizer, "encode_plain"):
            return self._tokenizer.encode_plain(texts)
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return flatten([self._tokenizer.encode(text, **options) for text in texts])

    def __call__(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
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
        """A control token that the vocabulary itself matched (Unigram's `<s>`), as its single characters."""
        text = self._tokenizer.convert_ids_to_tokens(token)
        if self.backend is None:
            pieces = self._tokenizer.convert_tokens_to_ids(list(text))
        else:
            pieces = [piece.id for character in text for piece in self.backend.model.tokenize(character)]
        if any(piece is None or self._control[piece] for piece in pieces):
            raise ValueError(f"this tokenizer can only write the text {text!r} as a control token")
        return pieces
