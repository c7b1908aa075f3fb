"""The five tokens that give a sequence its structure, and the numbers of the question types."""

from typing import TYPE_CHECKING, NamedTuple

from jev_dataset.records.questions import KINDS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHOICE, SCORE, NOUL = map(KINDS.index, ("choice", "score", "noul"))
IGNORE = -100
MARKER_NAMES = ("<state>", "<q>", "<opt>", "</opt>", "<decide>")


class Markers(NamedTuple):
    state: int
    question: int
    option: int
    end_option: int
    decide: int


class Frame(NamedTuple):
    """The ids that a tokenizer puts before and after a text, such as [CLS] and [SEP]; and an id that is never read."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    filler: int = 0

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "Frame":
        bare = tokenizer.encode("a", add_special_tokens=False)
        framed = tokenizer.encode("a")
        start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
        return cls(tuple(framed[:start]), tuple(framed[start + len(bare) :]), tokenizer.pad_token_id or 0)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.after)
