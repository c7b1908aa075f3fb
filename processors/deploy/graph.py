"""A model as a module for ONNX, and the `tokenizer.json` that gives it the ids that it was trained on."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors
from torch import nn
from transformers import PreTrainedModel

from jev_dataset.records.record import BLANKS

from .. import ragged
from ..artifacts.export import MOST_TOKENS, TOKENIZER, OpenDescription
from ..encoding.columns import Merge
from ..encoding.small_tokenizers import RestrictedBPETokenizer
from ..encoding.tokenizing import AWKWARD, with_model
from ..model import PackedDecisionModel
from ..processor import JevProcessor

_UNMATCHABLE = "\U0010fffe\U0010ffff"
Outputs = tuple[torch.Tensor, torch.Tensor]
_NEVER = -1e9


class Cut(NamedTuple):
    """`limit` counts a state's frame too. The graph cuts at `front`; the tokenizer cuts a far longer text on `side`."""

    limit: int
    side: str | None
    front: int
    filler: int | None


def _frame(processor: JevProcessor) -> tuple[list[int], list[int]]:
    if not processor.layout.reads_markers:
        return list(processor.layout.frame.before), list(processor.layout.frame.after)
    bos = [] if processor.bos_token_id is None else [processor.bos_token_id]
    return [*bos, processor.markers.state], []


def cut_of(processor: JevProcessor) -> Cut:
    before, after = _frame(processor)
    size = processor.settings.max_state - processor.prompt.marker_in_limit
    prefix = int(processor.plain([processor.prompt.state_prefix.rstrip()])[1][0])
    front = max(min(prefix, size), {"tail": size, "head": 0, "middle": (size + 1) // 2}[processor.settings.truncate])
    side = "right" if front == size else None if front else "left"
    return Cut(
        len(before) + size + len(after),
        side,
        len(before) + front,
        None if before or after else processor.layout.frame.filler,
    )


def _without_control_tokens(backend: Tokenizer) -> Tokenizer:
    """Return the tokenizer without its control tokens.

    The file has no setting that keeps a text from spelling one. A token outside the vocabulary gets its id from its
    place in the list, so such a one stays, under a name that no text holds.
    """
    head, _, model = backend.to_str().partition(',"model":')
    spec: dict[str, Any] = json.loads(head + "}")
    spec["added_tokens"] = [
        {**token, "content": f"{_UNMATCHABLE}{token['id']}", "normalized": False} if token["special"] else token
        for token in spec["added_tokens"]
        if not token["special"] or backend.model.token_to_id(token["content"]) is None
    ]
    return Tokenizer.from_str(with_model(spec, model))


def _spelling_out(tokenizer: Tokenizer, control: list[str]) -> None:
    """Make the tokenizer spell its control tokens.

    A Unigram vocabulary matches its own `<s>` in a text. Like `PlainText`, this gives the single characters.
    """
    matched = [
        text for text in control if tokenizer.token_to_id(text) in tokenizer.encode(text, add_special_tokens=False).ids
    ]
    places = [
        (re.escape(text[:at]), re.escape(text[at]), re.escape(text[at + 1 :]))
        for text in matched
        for at in range(len(text))
    ]
    if pattern := "|".join(f"(?<={before}){character}(?={after})" for before, character, after in places):
        steps = [tokenizer.pre_tokenizer, pre_tokenizers.Split(Regex(pattern), behavior="isolated")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(filter(None, steps)))


def _prepending(tokenizer: Tokenizer, prefix: str) -> tuple[Tokenizer, dict[int, int]]:
    """Return the tokenizer with `prefix` before every text, and the ids that stand for others.

    A normaliser also sees each added token, and each stretch of text between those that are matched before it runs. So
    an added token gives way to a copy that is matched afterwards, and whose name makes the prefix go again.
    """
    head, _, model = tokenizer.to_str().partition(',"model":')
    spec: dict[str, Any] = json.loads(head + "}")
    words = [token for token in spec["added_tokens"] if not token["special"]]
    for token in words:
        token["special"] = True
    prepending = _without_control_tokens(Tokenizer.from_str(with_model(spec, model)))
    steps = [normalizers.Prepend(prefix), normalizers.Replace(prefix + _UNMATCHABLE, ""), prepending.normalizer]
    prepending.normalizer = normalizers.Sequence(list(filter(None, steps)))
    flags = ("single_word", "lstrip", "rstrip")
    prepending.add_tokens(
        [AddedToken(_UNMATCHABLE + word["content"], **{name: word[name] for name in flags}) for word in words]
    )
    return prepending, {prepending.token_to_id(_UNMATCHABLE + word["content"]): word["id"] for word in words}


def blank_ids(tokenizer: Tokenizer, processor: JevProcessor, table: np.ndarray | None) -> list[int]:
    """Return the file's ids that stand for spaces or invisible characters, or for a part of one."""
    model_ids = np.arange(max(tokenizer.get_vocab().values()) + 1) if table is None else table
    texts = processor.tokenizer.batch_decode(np.arange(len(processor.tokenizer))[:, None].tolist())
    blank = [number for number, text in enumerate(texts) if not text.strip(BLANKS)]
    return np.flatnonzero(np.isin(model_ids, [*blank, *processor.plain(list(BLANKS))[0]])).tolist()


def awkward_texts(processor: JevProcessor) -> list[str]:
    """Return texts on which a tokenizer file is most likely to differ from the processor."""
    added = [token.content for token in processor.tokenizer.added_tokens_decoder.values()]
    spelled = [f"{token} a{token}b {token}" for token in dict.fromkeys([*added[:4], *added[-4:]])]
    return [*spelled, "  two spaces first", "\n(a line first)", "ΟΔΟΣ Привет مرحبا", *filter(str.strip, AWKWARD)]


def standalone_tokenizer(processor: JevProcessor) -> tuple[Tokenizer, np.ndarray | None]:
    """Return the file's tokenizer. If its ids are not the model's, also a table from the one to the other."""
    plain = processor.plain
    prompt = processor.prompt
    table = np.arange(processor.vocab_size)
    shift = 0
    backend = plain.backend
    if isinstance(processor.tokenizer, RestrictedBPETokenizer):
        backend, kept = processor.tokenizer.base_and_table()
        table = np.concatenate([kept, table])
        shift = len(kept)
    if backend is None:
        raise ValueError(f"{type(processor.tokenizer).__name__} cannot be written as a tokenizer.json")
    tokenizer = _without_control_tokens(backend)
    before, after = _frame(processor)
    cut = cut_of(processor)
    control = [
        token.content
        for id, token in backend.get_added_tokens_decoder().items()
        if token.special and id != plain.unknown_id
    ]
    _spelling_out(tokenizer, control)
    if steps := prompt.normalizers():
        tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    if prompt.state_prefix:
        # Its ids go into the frame, if they are the same before any text. Then even an empty text gets them.
        prefix = plain([prompt.state("").rstrip()])[0].tolist()
        texts = awkward_texts(processor)
        encoded = (
            [*prefix, *table[encoding.ids]] for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)
        )
        if all(np.array_equal(ids, plain([prompt.state(text)])[0]) for ids, text in zip(encoded, texts)):
            before = [*before, *prefix]
        else:
            tokenizer, copies = _prepending(tokenizer, prompt.state_prefix)
            size = max([len(table), *(number + 1 for number in copies)])
            table = np.concatenate([np.resize(table, size), table])
            shift = size
            table[list(copies)] = list(copies.values())
    template = [*(f"id{token}" for token in before), "$A", *(f"id{token}" for token in after)]
    special = [(f"id{token}", shift + token) for token in {*before, *after}]
    tokenizer.post_processor = processors.TemplateProcessing(" ".join(template), special_tokens=special)
    tokenizer.enable_padding(pad_id=shift + processor.pad_token_id)
    if cut.side:
        tokenizer.enable_truncation(max(MOST_TOKENS, cut.limit + 1), direction=cut.side)
    return tokenizer, table if shift else None


def save_processor(processor: JevProcessor, folder: Path) -> None:
    """Write what an export that answers any question needs to encode records as this processor does."""
    tokenizer = processor.tokenizer
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} cannot be written as a tokenizer.json")
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    backend.save(str(folder / TOKENIZER))
    OpenDescription(
        settings=processor.settings,
        prompt=processor.prompt_settings(),
        markers=list(processor.markers),
        renames=list(processor.renames),
        special_ids=tokenizer.all_special_ids,
        unknown_id=tokenizer.unk_token_id,
        pad_id=tokenizer.pad_token_id,
        has_token_types="token_type_ids" in tokenizer.model_input_names,
    ).save(folder)


class Signature(NamedTuple):
    """An example of each of a graph's inputs, the names of the axes on which they vary, and the outputs' names."""

    inputs: dict[str, torch.Tensor]
    axes: dict[int, str]
    outputs: list[str]

    @classmethod
    def of_texts(cls, inputs: list[str], outputs: list[str]) -> "Signature":
        return cls({name: torch.ones(2, 5, dtype=torch.long) for name in inputs}, {0: "batch", 1: "tokens"}, outputs)


class OpenGraph(nn.Module):
    """A graph that reads the questions too. It is built from a model and its processor.

    Its method's `export_scorer` makes its inputs, and `Predictor` applies the policy.
    """

    backbone: PreTrainedModel
    signature: Signature


class Graph(nn.Module):
    """It gives each option's logit, and the state's vector. `decisions` adds the rest.

    Args:
        batch: What the collator makes of a record with all the questions.
    """

    def __init__(self, model: PackedDecisionModel, batch: Mapping[str, torch.Tensor], cut: Cut) -> None:
        super().__init__()
        self.backbone = model.backbone
        self.head = model.head
        self.cut = cut
        self.signature = Signature.of_texts(["input_ids", "attention_mask"], ["logits", "state_vector"])
        self.id_table: torch.Tensor | None = None  # from the tokenizer file's ids to the model's
        self.is_option = batch["option_index"][0] >= 0
        self.merges: list[tuple[torch.Tensor, torch.Tensor, float]] = []

    @classmethod
    def longest_state(cls, model: PackedDecisionModel, processor: JevProcessor) -> int:
        """Return the most tokens of a state that the graph can read as the model does."""
        return processor.settings.max_state

    def merge(self, merge: Merge) -> None:
        """Add a rename to the graph. Renamed options are laid out as `[new options, most old ones]`."""
        counts = np.bincount(merge.owners)
        real = np.arange(counts.max()) < counts[:, None]
        grid = np.argsort(merge.owners, kind="stable")[ragged.offsets_of(counts)[:-1, None] + real.cumsum(1) - 1]
        self.merges.append((torch.from_numpy(grid), torch.from_numpy(real), merge.temperature))

    def _read(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        raise NotImplementedError

    def _shortened(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Drop the tokens behind the first `front` that pass the limit."""
        # A slice would not do: torch 2.9 leaves it out of the graph if the example is shorter than the limit.
        place = torch.arange(torch.sym_min(ids.shape[1], self.cut.limit))
        size = mask.sum(1, keepdim=True)
        taken = place + (place >= self.cut.front) * (size - self.cut.limit).clamp(min=0)
        return ids.gather(1, taken), mask.gather(1, taken)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        if self.id_table is not None:
            input_ids = self.id_table[input_ids]
        logits, vectors = self._read(*self._shortened(input_ids, attention_mask))
        for grid, real, temperature in self.merges:
            logits = (logits[:, grid] / temperature).masked_fill(~real, _NEVER).logsumexp(2) * temperature
        return logits, vectors
