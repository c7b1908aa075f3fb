"""What becomes of bad records: they are raised, or left out and counted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..errors import JevError, setting, warn
from .reading import Entry

_LISTED = 20


@dataclass
class Skips:
    count: int = 0
    first: list[str] = field(default_factory=list)

    def noting(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yield all the entries, with the bad ones counted."""
        for entry in entries:
            if isinstance(entry.result, JevError) and not entry.result.fatal:
                self.count += 1
                if len(self.first) < _LISTED:
                    self.first.append(str(entry.result))
            yield entry

    def filter(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Return the good entries. A fatal error passes too: what lies behind it could not be counted."""
        return (entry for entry in self.noting(entries) if not isinstance(entry.result, JevError) or entry.result.fatal)

    def warn(self) -> None:
        if self.count:
            lines = [f"Skipped {self.count:,} bad record{'s' * (self.count > 1)}:", *self.first[:_LISTED]]
            if self.count > _LISTED:
                lines.append(f"and {self.count - _LISTED:,} more; `jev-dataset validate` lists them all")
            warn("\n  ".join(lines))


def check_on_error(on_error: str) -> None:
    if on_error not in ("raise", "skip"):
        raise ValueError(f"{setting('on_error')} must be 'raise' or 'skip', not {on_error!r}")


def good_entries(entries: Iterable[Entry], on_error: str, name: str | None = None) -> Iterator[Entry]:
    """Yield the entries that hold a record. A bad one is raised, or skipped and counted; having none is an error."""
    skips = Skips()
    empty = True
    for entry in skips.filter(entries) if on_error == "skip" else entries:
        if isinstance(entry.result, JevError):
            raise entry.result
        empty = False
        yield entry
    skips.warn()
    if empty:
        raise JevError("no records", file=name)
