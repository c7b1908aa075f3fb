"""Makes a tokenizer quick to fingerprint and to send to `map`'s workers.

Beside its Rust backend, a transformers tokenizer keeps the vocabulary and merges as Python objects. `datasets` pickles
those entry by entry, which takes a second or more: once for the fingerprint, and again for each worker in turn.
"""

import copy
import marshal
from operator import itemgetter
from typing import Any

_TABLES = ("_vocab", "_merges", "_vocab_scores")
_BY_VALUE = 2  # later marshal versions also record which strings are one object, which varies from run to run


def split_tables(tokenizer: Any) -> tuple[Any, dict[str, bytes]]:
    """A shallow copy of the tokenizer without its tables, and each table as bytes that depend on its content alone."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer, {}
    bare, tables = copy.copy(tokenizer), {}
    for name in _TABLES:
        table: Any = vars(bare).get(name)
        if type(table) is dict:  # the backend lists a vocabulary in another order each time
            table = dict(sorted(table.items(), key=itemgetter(1)))
        if type(table) in (dict, list):
            tables[name] = marshal.dumps(table, _BY_VALUE)
            delattr(bare, name)
    return bare, tables


def restore_tables(bare: Any, tables: dict[str, bytes]) -> None:
    for name, table in tables.items():
        setattr(bare, name, marshal.loads(table))
