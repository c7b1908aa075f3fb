"""`ByteTokenizer`: 256 bytes, then `<pad>`, `<s>` and `</s>`."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import TokenizersBackend

from jev_dataset.reader import Data

from .texts import questions_of, register

_VERSION = 1
_BYTES = [chr(byte) if 32 <= byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]
_SPECIALS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}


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
            vocabulary = {token: index for index, token in enumerate([*_BYTES, *_SPECIALS.values()])}
            backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
            backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        defaults = {**_SPECIALS, "model_max_length": 4096, "split_special_tokens": True}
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
