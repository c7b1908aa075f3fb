"""What a read has to say at its end: the bad records that it left out, and what was doubtful in the good ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..errors import JevError, setting, warn
from .doubts import RecordWarnings
from .reading import Entry, noting_changes

_LISTED = 20


def check_on_error(on_error: str) -> None:
    if on_error not in ("raise", "skip"):
        raise ValueError(f"{setting('on_error')} must be 'raise' or 'skip', not {on_error!r}")


@dataclass
class Notes:
    """The notes of several pieces add up, so a read says the same however many processes shared it."""

    warnings: RecordWarnings = field(default_factory=RecordWarnings)
    skipped: int = 0
    first_skipped: list[str] = field(default_factory=list)

    def checked(self, entries: Iterable[Entry], on_error: str) -> Iterator[Entry]:
        """Yield the entries. A bad one is raised or counted, but one that hides the rest of its file is raised."""
        for entry in noting_changes(entries):
            if isinstance(error := entry.result, JevError):
                if error.fatal or on_error == "raise":
                    raise error
                self.skipped += 1
                self.first_skipped += [str(error)] * (len(self.first_skipped) < _LISTED)
            yield entry

    def update(self, other: "Notes") -> None:
        self.skipped += other.skipped
        self.first_skipped = [*self.first_skipped, *other.first_skipped][:_LISTED]
        self.warnings.update(other.warnings)

    def warn(self, of_unlabelled: bool = False) -> None:
        if self.skipped:
            lines = [f"Skipped {self.skipped:,} bad record{'s' * (self.skipped > 1)}:", *self.first_skipped]
            if self.skipped > _LISTED:
                lines.append(f"and {self.skipped - _LISTED:,} more; `jev-dataset validate` lists them all")
            warn("\n  ".join(lines))
        self.warnings.warn(of_unlabelled)


def good_entries(entries: Iterable[Entry]) -> Iterator[Entry]:
    return (entry for entry in entries if not isinstance(entry.result, JevError))


def no_records(name: str | None, split: str | None) -> JevError:
    return JevError("no records", f"in the {split} split" if split else "", name)


def read_whole(
    entries: Iterable[Entry], warnings: RecordWarnings, on_error: str, if_empty: JevError, of_unlabelled: bool = False
) -> Iterator[Entry]:
    """Yield a whole split's entries, as `Notes.checked` does, and warn at their end. It must have a good record."""
    notes = Notes(warnings)
    yield from warnings.watching(notes.checked(entries, on_error))
    notes.warn(of_unlabelled)
    if not warnings.questions:
        raise if_empty
