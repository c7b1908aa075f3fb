"""A `tokenizer.json` that turns a state into the ids that the model was trained on, and pads and cuts by itself."""

import json
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, normalizers, processors

from ...encoding.jev import JevProcessor
from ...tokenization.fast import with_model
from ...tokenization.restricted import RestrictedBPETokenizer

_UNMATCHABLE = "\U0010fffe\U0010ffff"


class Cut(NamedTuple):
    """`limit` counts a state's frame too. The tokenizer cuts on `side`; if that is None, the graph does at `front`."""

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
    (before, after), size = _frame(processor), processor.settings.max_state - processor.prompt.marker_in_limit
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
    """The file has no setting that keeps a text from spelling one. A token outside the vocabulary gets its id from
    its place in the list, so such a one stays, under a name that no text holds."""
    head, _, model = backend.to_str().partition(',"model":')
    spec: dict[str, Any] = json.loads(head + "}")
    spec["added_tokens"] = [
        {**token, "content": f"{_UNMATCHABLE}{token['id']}", "normalized": False} if token["special"] else token
        for token in spec["added_tokens"]
        if not token["special"] or backend.model.token_to_id(token["content"]) is None
    ]
    return Tokenizer.from_str(with_model(spec, model))


def standalone_tokenizer(processor: JevProcessor) -> tuple[Tokenizer, np.ndarray | None]:
    """The file's tokenizer. If its ids are not the model's, also a table from the one to the other."""
    backend, table, shift = processor.plain.backend, None, 0
    if isinstance(processor.tokenizer, RestrictedBPETokenizer):
        backend, kept = processor.tokenizer.base_and_table()
        table, shift = np.concatenate([kept, np.arange(processor.vocab_size)]), len(kept)
    if backend is None:
        raise ValueError(f"{type(processor.tokenizer).__name__} cannot be written as a tokenizer.json")
    tokenizer = _without_control_tokens(backend)
    steps = processor.prompt.normalizers()
    if steps:
        tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    (before, after), cut = _frame(processor), cut_of(processor)
    template = [*(f"id{token}" for token in before), "$A", *(f"id{token}" for token in after)]
    special = [(f"id{token}", shift + token) for token in {*before, *after}]
    tokenizer.post_processor = processors.TemplateProcessing(" ".join(template), special_tokens=special)
    tokenizer.enable_padding(pad_id=shift + processor.pad_token_id)
    if cut.side:
        tokenizer.enable_truncation(cut.limit, direction=cut.side)
    return tokenizer, table
