"""Two tokenizers for models that are trained from scratch: one of bytes, and one of a larger one's frequent tokens."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizer,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)

from jev_dataset import load
from jev_dataset.io.edited import holds_rows
from jev_dataset.reader import Data
from jev_dataset.records.values import loads

from .prompts import DEFAULT_PROMPT
from .tokenizing import PlainText, flatten

_VERSION = 1
_BYTES = [chr(byte) if 32 <= byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]
_BYTE_SPECIALS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
PAD, UNK, SEP = range(3)
_SPECIALS = {"pad_token": "<|pad|>", "unk_token": "<|unk|>", "sep_token": "<|sep|>"}
GPT2 = "openai-community/gpt2"


def register(tokenizer: type) -> None:
    """Register a tokenizer class.

    `AutoTokenizer` finds a saved class by name among registered ones, and registers them under a config class.
    """
    AutoTokenizer.register(type(f"{tokenizer.__name__}Config", (PreTrainedConfig,), {}), tokenizer, exist_ok=True)


def _rows(data: Any) -> Iterator[Mapping[str, Any]]:
    """Yield stored rows, from anything that `jev_dataset.load` takes; context/completion rows pass as they are."""
    if isinstance(data, Mapping):
        for split in [data["train"]] if "train" in data else data.values():
            yield from _rows(split)
    elif isinstance(data, str) or hasattr(data, "__fspath__"):
        yield from _rows(load(data, streaming=True))
    elif holds_rows(data) or "completion" in next(iter(data), {}):
        yield from data
    else:
        yield from load(list(data), split="train")


def _rendered(stored: Mapping[str, Any]) -> tuple[str, list[str]]:
    described = zip(stored["options"], stored["descriptions"])
    asked = stored["instructions"]
    options = [DEFAULT_PROMPT.option(stored["type"], name, text and loads(text)) for name, text in described]
    return "" if asked is None else DEFAULT_PROMPT.instructions(loads(asked)), options


def questions_of(data: Data) -> Iterator[tuple[str, list[str]]]:
    """Return each question's instructions and options, as the model reads them. Of several splits, train is read."""
    return (_rendered(question) for row in _rows(data) for question in row["questions"])


def texts_of(data: Data) -> Iterator[str]:
    """Yield every text that the model reads, in its order and as often."""
    for row in _rows(data):
        if "completion" in row:
            yield from (row["context"], row["completion"])
            continue
        yield DEFAULT_PROMPT.state(loads(row["state"]))
        for question in row["questions"]:
            instructions, options = _rendered(question)
            yield from (instructions, *options)


class ByteTokenizer(TokenizersBackend):
    """Each UTF-8 byte is its own id, so any text round-trips, a literal `<s>` included. It needs no download.

    Attributes:
        questions, targets: Lists of text that travel with the tokenizer, in `vocab.json`.

    >>> processors.ByteTokenizer().encode("é<s>")
    [195, 169, 60, 115, 62]
    """

    vocab_files_names = {"vocab_file": "vocab.json", "tokenizer_file": "tokenizer.json"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(
        self,
        vocab_file: str | None = None,
        questions: Iterable[str] | None = None,
        targets: Iterable[str] | None = None,
        **kwargs: object,
    ) -> None:
        if kwargs.setdefault("format_version", _VERSION) != _VERSION:
            raise ValueError(
                f"this tokenizer has format version {kwargs['format_version']}; this release reads {_VERSION}"
            )
        stored = json.loads(Path(vocab_file).read_bytes()) if vocab_file else {}
        self.questions = list(stored.get("questions", []) if questions is None else questions)
        self.targets = list(stored.get("targets", []) if targets is None else targets)
        if saved := kwargs.pop("tokenizer_file", None):
            backend = Tokenizer.from_file(saved)
        else:
            vocabulary = {token: index for index, token in enumerate([*_BYTES, *_BYTE_SPECIALS.values()])}
            backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
            backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        defaults = {**_BYTE_SPECIALS, "model_max_length": 4096, "split_special_tokens": True}
        super().__init__(tokenizer_object=backend, **{**defaults, **kwargs})

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: object) -> dict[str, Any]:
        return kwargs  # the base class would take our vocab.json for a BPE vocabulary

    @classmethod
    def from_dataset(cls, data: Data, **kwargs: Any) -> "ByteTokenizer":
        """Make a tokenizer with `questions` set to a jev data set's distinct instructions, and `targets` to its
        distinct options.
        """
        questions: dict[str, None] = {}
        targets: dict[str, None] = {}
        for instructions, options in questions_of(data):
            questions[instructions] = None
            targets.update(dict.fromkeys(options))
        return cls(questions=filter(None, questions), targets=targets, **kwargs)

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **_: object) -> str:
        """Turn ids into text.

        The backend replaces a whole run of bytes when one is invalid; this replaces only that one.
        """
        parts = []
        for are_bytes, run in itertools.groupby([token_ids] if isinstance(token_ids, int) else token_ids, (256).__gt__):
            if are_bytes:
                parts.append(bytes(run))
            else:
                parts += [self._tokenizer.decode([token], skip_special_tokens).encode() for token in run]
        return b"".join(parts).decode(errors="replace")

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-vocab.json" if filename_prefix else "vocab.json")
        path.write_text(json.dumps({"questions": self.questions, "targets": self.targets}, indent=2), encoding="utf-8")
        return (str(path),)

    def _save_pretrained(self, save_directory: str, file_names: tuple[str, ...], **kwargs: Any) -> tuple[str, ...]:
        written = super()._save_pretrained(save_directory, file_names, **kwargs)
        return written + self.save_vocabulary(save_directory, kwargs.get("filename_prefix"))


register(ByteTokenizer)


def _count(backend: Tokenizer, texts: Iterable[str]) -> Counter[int]:
    """Count base ids in the order of their first appearance, which is what breaks ties."""
    if isinstance(texts, str):
        raise TypeError("expected several texts, not one string")
    counts: Counter[int] = Counter()
    remaining = iter(texts)
    while batch := Counter(itertools.islice(remaining, 4096)):
        for times, encoding in zip(batch.values(), backend.encode_batch_fast(list(batch), add_special_tokens=False)):
            counts.update(
                encoding.ids if times == 1 else {token: count * times for token, count in Counter(encoding.ids).items()}
            )
    return counts


class RestrictedBPETokenizer(PreTrainedTokenizer):
    """Splits text as its base does, and maps every token that it did not keep to UNK. PAD is 0, UNK 1 and SEP 2.

    The base runs in the `tokenizers` library and is saved along. The mapping does not, since a BPE model there needs
    every intermediate merge in its vocabulary. Build one with `from_texts` or `from_dataset`.

    Attributes:
        coverage: The share of the fitted texts' tokens that were kept.

    >>> tokenizer = processors.RestrictedBPETokenizer.from_dataset("data", max_vocab=40, base=backbone)
    >>> len(tokenizer), tokenizer.coverage < 1
    (40, True)
    """

    vocab_files_names = {"vocab_file": "restricted_bpe.json"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file: str | None = None, fitted: dict[str, Any] | None = None, **kwargs: object) -> None:
        if fitted is None:
            if vocab_file is None:
                raise ValueError("build this tokenizer with from_texts, from_dataset or from_pretrained")
            fitted = json.loads(Path(vocab_file).read_bytes())
        if fitted["format_version"] != _VERSION:
            raise ValueError(
                f"this tokenizer has format version {fitted['format_version']}; this release reads {_VERSION}"
            )
        self.coverage: float = fitted["coverage"]
        self._kept: list[int] = fitted["kept"]
        self._base = Tokenizer.from_str(json.dumps(fitted["base"]))
        self._base.encode_special_tokens = True
        self._tokens = [*_SPECIALS.values(), *map(self._base.id_to_token, self._kept)]
        self._ids = {token: index for index, token in enumerate(self._tokens)}
        self._local = np.full(max(self._base.get_vocab().values()) + 1, UNK, np.int32)
        self._local[self._kept] = np.arange(len(_SPECIALS), len(self._tokens))
        super().__init__(**{**_SPECIALS, "split_special_tokens": True, **kwargs})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._base.encode_special_tokens = True  # pickling drops this flag

    @classmethod
    def from_texts(
        cls, texts: Iterable[str], max_vocab: int = 4096, base: str | PreTrainedTokenizerBase = GPT2, **kwargs: Any
    ) -> "RestrictedBPETokenizer":
        """Keep the `max_vocab - 3` most frequent tokens of `base`, which is a tokenizer or the name of one."""
        if max_vocab <= len(_SPECIALS):
            raise ValueError(f"max_vocab must be above {len(_SPECIALS)}, which PAD, UNK and SEP take, not {max_vocab}")
        if isinstance(base, str | os.PathLike):
            base = AutoTokenizer.from_pretrained(base, trust_remote_code=False)
        backend = PlainText(base).backend
        if backend is None:
            raise ValueError(
                f"{type(base).__name__} is not backed by the tokenizers library, so it cannot be saved along"
            )
        counts = _count(backend, texts)
        total = counts.total()
        for control in (*base.all_special_ids, *map(backend.token_to_id, _SPECIALS.values())):
            del counts[control]
        kept = counts.most_common(max_vocab - len(_SPECIALS))
        fitted = {
            "format_version": _VERSION,
            "coverage": sum(count for _, count in kept) / total if total else 0.0,
            "kept": [token for token, _ in kept],
            "base": json.loads(backend.to_str()),
        }
        return cls(fitted=fitted, **kwargs)

    @classmethod
    def from_dataset(
        cls, data: Data, max_vocab: int = 4096, base: str | PreTrainedTokenizerBase = GPT2, **kwargs: Any
    ) -> "RestrictedBPETokenizer":
        """Fit as `from_texts`, streaming over the rendered text of jev records, or over context/completion rows."""
        return cls.from_texts(texts_of(data), max_vocab, base, **kwargs)

    def coverage_of(self, held_out: Data) -> float:
        """Return the share of tokens that are not UNK, in a list of texts or in a data set."""
        given = [item for item in held_out if isinstance(item, str)] if isinstance(held_out, list | tuple) else []
        counts = _count(self._base, given or texts_of(held_out))
        return sum(count for token, count in counts.items() if self._local[token] != UNK) / max(1, counts.total())

    @property
    def vocab_size(self) -> int:
        return len(self._tokens)

    def get_vocab(self) -> dict[str, int]:
        return {**self._ids, **self.added_tokens_encoder}

    def base_and_table(self) -> tuple[Tokenizer, np.ndarray]:
        """Return the base tokenizer, and for each of its ids the one that it has here."""
        return self._base, self._local

    def _added_words(self) -> bool:
        return not all(token.special for token in self._added_tokens_decoder.values())

    def encode_plain(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of many texts end to end, and each text's length. This is the quick way to encode in bulk."""
        if self._added_words():
            return flatten([self.convert_tokens_to_ids(self.tokenize(text)) for text in texts])
        ids, lengths = flatten(
            [encoding.ids for encoding in self._base.encode_batch_fast(texts, add_special_tokens=False)]
        )
        return self._local[ids], lengths

    def encode(self, text: str | list[str] | list[int], *args: object, **kwargs: object) -> list[int]:
        if isinstance(text, str) and not args and not kwargs and self.split_special_tokens:
            return self.encode_plain([text])[0].tolist()
        return super().encode(text, *args, **kwargs)

    def encode_qa(self, context: str, question: str, answer: str | None = None) -> tuple[list[int], list[int] | None]:
        """Return `context SEP question SEP`, and the answer's ids."""
        return [*self.encode(context), SEP, *self.encode(question), SEP], None if answer is None else self.encode(
            answer
        )

    def tokenize(self, text: str, **kwargs: object) -> list[str]:
        """Tokenize as the base class does, except that added words still match while special tokens are kept
        as text.
        """
        if not kwargs.get("split_special_tokens", self.split_special_tokens) or not self._added_words():
            return super().tokenize(text, **kwargs)
        words = {token.content for token in self._added_tokens_decoder.values() if not token.special}
        runs = itertools.groupby(self.tokens_trie.split(text), words.__contains__)
        return [token for are_words, run in runs for token in (run if are_words else self._tokenize("".join(run)))]

    def _tokenize(self, text: str, **_: object) -> list[str]:
        return [self._tokens[index] for index in self._local[self._base.encode(text, add_special_tokens=False).ids]]

    def _convert_token_to_id(self, token: str) -> int:
        return self._ids.get(token, UNK)

    def _convert_id_to_token(self, index: int) -> str:
        return self._tokens[index if 0 <= index < len(self._tokens) else UNK]

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        runs = itertools.groupby(tokens, lambda token: self._ids.get(token, PAD) > SEP)
        return "".join(
            self._base.decode([self._kept[self._ids[token] - len(_SPECIALS)] for token in run])
            if kept
            else "".join(run)
            for kept, run in runs
        )

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        return token_ids_0 if token_ids_1 is None else [*token_ids_0, SEP, *token_ids_1, SEP]

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        if already_has_special_tokens or token_ids_1 is None:
            return super().get_special_tokens_mask(token_ids_0, token_ids_1, already_has_special_tokens)
        return [0] * len(token_ids_0) + [1] + [0] * len(token_ids_1) + [1]

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(
            save_directory, (f"{filename_prefix}-" if filename_prefix else "") + self.vocab_files_names["vocab_file"]
        )
        fitted = {
            "format_version": _VERSION,
            "coverage": self.coverage,
            "kept": self._kept,
            "base": json.loads(self._base.to_str()),
        }
        path.write_text(json.dumps(fitted), encoding="utf-8")
        return (str(path),)


register(RestrictedBPETokenizer)
