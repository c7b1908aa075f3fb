"""How much work a request may ask for, and which requests are kept from holding up the small ones."""

from collections.abc import Collection

from starlette.exceptions import HTTPException

from jev_dataset.records.record import Record

from ..encoding.identity import question_key

MOST_OPTIONS = 4096
MOST_CHARACTERS = 1 << 18
_SMALL_OPTIONS = 128
_SMALL_CHARACTERS = 1 << 13


def is_large(record: Record, built_in: Collection[str]) -> bool:
    """Tell whether a request belongs in the slow queue, and refuse one that passes a limit.

    Args:
        built_in: The keys of the model's own questions, which do not count.
    """
    questions = [question for question in record.questions if question_key(question) not in built_in]
    options = sum(len(question.options) for question in questions)
    texts = (text for asked in questions for text in (asked.instructions, *asked.options, *asked.descriptions))
    characters = sum(map(len, filter(None, texts)))
    for count, limit, unit in [(options, MOST_OPTIONS, "options"), (characters, MOST_CHARACTERS, "characters")]:
        if count > limit:
            raise HTTPException(413, f"the questions have {count:,} {unit} in all, and the limit is {limit:,}")
    return options > _SMALL_OPTIONS or characters + len(record.state) > _SMALL_CHARACTERS
