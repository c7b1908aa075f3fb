"""Counts the records that `on_error="skip"` leaves out."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .errors import JevError, JevWarning
from .reading import Entry

_LISTED = 20


@dataclass
class Skips:
    count: int = 0
    first: list[str] = field(default_factory=list)

    def filter(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """The good entries. A fatal error passes too: what lies behind it could not be counted."""
        for entry in entries:
            if isinstance(entry.result, JevError) and not entry.result.fatal:
                self.count += 1
                if len(self.first) < _LISTED:
                    self.first.append(str(entry.result))
            else:
                yield entry

    def warn(self) -> None:
        if self.count:
            lines = [f"Skipped {self.count:,} bad record{'s' * (self.count > 1)}:", *self.first[:_LISTED]]
            if self.count > _LISTED:
                lines.append(f"and {self.count - _LISTED:,} more; `jev-dataset validate` lists them all")
            warnings.warn("\n  ".join(lines), JevWarning, stacklevel=2)
