"""Training from a stream: shuffled across the whole corpus, shared among readers, and resumed where it stood.

A source is cut into blocks, and the blocks into lanes that each cover one stretch of it. A buffer takes a few records
from every lane, so even a corpus that is sorted by source is mixed from its first step. Each reader (a rank's worker)
goes through its share again and again, so that no rank runs dry first.
"""

import base64
import copy
import itertools
import json
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset, Features, IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from jev_dataset.errors import setting
from jev_dataset.io.notes import Notes, good_entries
from jev_dataset.io.outputs import staged_file
from jev_dataset.io.reading import Entry, valid
from jev_dataset.reader import Reader
from jev_dataset.records.record import to_tables

from ..collator import EncodedRow
from .folder import find_checkpoint

SHUFFLE_BUFFER = 10_000
_LANES = 64  # over all readers
_FEWEST_LANES = 8  # of one reader
_WINDOW = 8192  # records that are encoded and packed together, unless the buffer is smaller
_SMALLEST_WINDOW = 128
_Item = TypeVar("_Item")


class Blocks(ABC, Generic[_Item]):
    """A source as `count` runs of items, each of which can be read without those before it."""

    count: int

    @abstractmethod
    def read(self, block: int) -> Iterator[_Item]: ...

    @abstractmethod
    def tables(self, items: list[_Item]) -> Iterator[pa.Table]:
        """Yield these items as Arrow rows."""

    def end_pass(self) -> None:
        """Say what a pass over the source has to say."""


class StoredBlocks(Blocks[int]):
    """The rows of a `Dataset`, whether they are records or sequences."""

    def __init__(self, rows: Dataset, wanted: int) -> None:
        self._rows = rows.with_format("arrow")
        self.count = min(wanted, len(rows))

    def read(self, block: int) -> Iterator[int]:
        return iter(range(len(self._rows) * block // self.count, len(self._rows) * (block + 1) // self.count))

    def tables(self, items: list[int]) -> Iterator[pa.Table]:
        yield self._rows[items]


class ReadBlocks(Blocks[Entry]):
    """The train split of files or of a stream."""

    def __init__(self, reader: Reader, wanted: int) -> None:
        self._reader = reader
        self._blocks = reader.scanner("train").blocks(wanted)
        self._notes = Notes(reader.warnings())
        self.count = len(self._blocks)

    def read(self, block: int) -> Iterator[Entry]:
        entries = self._notes.checked(self._blocks[block](), self._reader.on_error)
        return good_entries(self._notes.warnings.watching(entries))

    def tables(self, items: list[Entry]) -> Iterator[pa.Table]:
        return to_tables(valid(items))

    def end_pass(self) -> None:
        self._notes.warn()
        self._notes = Notes(self._reader.warnings())


@dataclass
class Position:
    """Where a reader is in a source: at which pass and buffer, and how far into that buffer.

    `reads` counts the passes that were too large to keep in memory. `lanes` has, for the start of the buffer, each
    lane's finished blocks and the items taken from its next one.
    """

    epoch: int = 0
    reads: int = 0
    buffer: int = 0
    taken: int = 0
    lanes: list[list[int]] = field(default_factory=list)


def blocks_wanted(readers: int) -> int:
    return max(_LANES, _FEWEST_LANES * readers)


class Shuffled(Generic[_Item]):
    """One reader's share of a source: whole blocks where they go round evenly, and otherwise every n-th item."""

    def __init__(self, blocks: Blocks[_Item], reader: int, readers: int, buffer_size: int, seed: Sequence[int]) -> None:
        by_block = blocks.count % readers == 0 or blocks.count >= _FEWEST_LANES * readers
        own = np.arange(blocks.count)[reader::readers] if by_block else np.arange(blocks.count)
        self.blocks = blocks
        self.position = Position()
        self._lanes = np.array_split(own, min(len(own), blocks_wanted(readers) // readers))
        self._every = (0, 1) if by_block else (reader, readers)
        self._buffer_size = buffer_size
        self._seed = [*seed, reader]

    def _lane(self, order: np.ndarray, place: list[int]) -> Iterator[_Item]:
        """Yield a lane's items from its `place` on, and keep that up to date."""
        first, step = self._every
        for block in order[place[0] :].tolist():
            for item in itertools.islice(self.blocks.read(block), (first + block) % step + place[1] * step, None, step):
                place[1] += 1
                yield item
            place[:] = [place[0] + 1, 0]

    def _buffers(self) -> Iterator[list[_Item]]:
        """Yield the rest of this pass, a buffer at a time, each with `position` at its start."""
        position = self.position
        places = copy.deepcopy(position.lanes) or [[0, 0] for _ in self._lanes]
        random = np.random.default_rng([*self._seed, position.reads])
        lanes = [self._lane(random.permutation(blocks), place) for blocks, place in zip(self._lanes, places)]
        while True:
            position.lanes = copy.deepcopy(places)
            buffer: list[_Item] = []
            while len(buffer) < self._buffer_size:
                share = math.ceil((self._buffer_size - len(buffer)) / len(lanes))
                if not (more := [item for lane in lanes for item in itertools.islice(lane, share)]):
                    break
                buffer += more
            if not buffer:
                return
            yield buffer
            position.buffer += 1

    def _in_new_order(self, buffer: list[_Item]) -> Iterator[_Item]:
        position = self.position
        order = np.random.default_rng([*self._seed, position.epoch, position.buffer]).permutation(len(buffer))
        for place in order[position.taken :].tolist():
            position.taken += 1
            yield buffer[place]
        position.taken = 0

    def one_pass(self) -> Iterator[_Item]:
        for buffer in self._buffers():
            yield from self._in_new_order(buffer)

    def endless(self) -> Iterator[_Item]:
        whole: list[_Item] = []  # a share that fits the buffer is read once
        while True:
            for buffer in [whole] if whole else self._buffers():
                whole = buffer if self.position.buffer == 0 and len(buffer) < self._buffer_size else []
                yield from self._in_new_order(buffer)
            if not whole and not self.position.buffer:
                raise ValueError("the stream has fewer records than there are ranks and workers to read it")
            self.blocks.end_pass()
            self.position = Position(self.position.epoch + 1, self.position.reads + (not whole))


@dataclass(frozen=True)
class StreamSource:
    """`encode` turns some of the rows that `blocks` gives into sequences."""

    blocks: Blocks[Any]
    encode: Callable[[pa.Table], pa.Table]
    weight: float


class TrainingStream(TrainerCallback):
    """A run's sources as one endless stream of packs. As a callback, it stores its place with each checkpoint.

    Workers read ahead of the training step. So each notes where its windows begin, in a file that this process reads.
    """

    def __init__(
        self,
        sources: Sequence[StreamSource],
        pack: Callable[[pa.Table], pa.Table] | None,
        arguments: TrainingArguments,
        buffer_size: int,
    ) -> None:
        self._sources = sources
        self._pack = pack
        self._buffer_size = buffer_size
        self._seed = arguments.seed
        self._rank = arguments.process_index
        self._ranks = arguments.world_size
        self._workers = max(1, arguments.dataloader_num_workers)
        self._file_name = f"jev_stream_{self._rank}.json"
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log_folder = self._scratch.name
        # If a kill left the checkpoint without this file, `Trainer` reads up to its step instead.
        saved = (checkpoint := find_checkpoint(arguments)) and checkpoint / self._file_name
        self._resumed: dict[str, Any] = json.loads(saved.read_bytes()) if saved and saved.exists() else {}
        self.is_resumed = bool(self._resumed)
        self._starts = self._resumed.get("workers") or [{"window": 0, "before": 0, "used": 0}] * self._workers
        if (workers := len(self._starts)) != self._workers:
            raise ValueError(f"{checkpoint} read its stream with {setting('dataloader_num_workers', str(workers))}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scratch": None}  # only this process removes the folder

    def dataset(self, example: pa.Table) -> IterableDataset:
        """Return the stream, with a shard for each reader, which is how accelerate and the loader share it out."""
        features = Features.from_arrow_schema((self._pack(example) if self._pack else example).schema)
        slots = list(range(self._workers)) * self._ranks
        return IterableDataset.from_generator(_packs_of, features, {"stream": self, "slots": slots})

    def _log(self, worker: int) -> Path:
        return Path(self._log_folder, f"{worker}.jsonl")

    def _window(self, items: list[Iterator[Any]], seed: list[int]) -> pa.Table:
        """Return the next records of all sources as sequences. Each source's come in its own order."""
        weights = np.array([source.weight for source in self._sources])
        random = np.random.default_rng(seed)
        counts = random.multinomial(
            np.clip(self._buffer_size, _SMALLEST_WINDOW, _WINDOW), weights / weights.sum()
        ).tolist()
        parts = [
            pa.concat_tables(map(source.encode, source.blocks.tables(list(itertools.islice(of_source, count)))))
            for source, of_source, count in zip(self._sources, items, counts)
            if count
        ]
        turns = np.concatenate([np.sort(random.random(len(part))) for part in parts])
        return pa.concat_tables(parts).take(np.argsort(turns))

    def packs(self, slot: int) -> Iterator[EncodedRow]:
        """Yield the packs of one of this rank's workers. The loader asks the first slot first, even on a resume."""
        worker = (slot + self._resumed.get("batches", 0)) % self._workers
        reader = self._rank * self._workers + worker
        start = self._starts[worker]
        streams = [
            Shuffled(source.blocks, reader, self._ranks * self._workers, self._buffer_size, [self._seed, number])
            for number, source in enumerate(self._sources)
        ]
        for stream, position in zip(streams, start.get("positions", ())):
            stream.position = Position(**copy.deepcopy(position))
        items = [stream.endless() for stream in streams]
        before = start["before"]
        for window in itertools.count(start["window"]):
            place = {"window": window, "before": before, "positions": [asdict(stream.position) for stream in streams]}
            with self._log(worker).open("a", encoding="utf-8") as log:
                log.write(json.dumps(place) + "\n")
            if not len(sequences := self._window(items, [self._seed, reader, window])):
                continue  # nothing in it fits the limits
            packs = self._pack(sequences) if self._pack else sequences
            for batch in packs[max(0, start["used"] - before) :].to_batches(64):
                yield from batch.to_pylist()
            before += len(packs)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        batches = state.global_step * args.gradient_accumulation_steps
        workers = []
        for worker in range(self._workers):
            used = len(range(worker, batches, self._workers)) * args.per_device_train_batch_size
            lines = self._log(worker).read_text("utf-8").split("\n")[:-1] if self._log(worker).exists() else []
            place = next(
                (place for place in map(json.loads, reversed(lines)) if place["before"] <= used), self._starts[worker]
            )
            workers.append({**place, "used": used})
        random = base64.b64encode(torch.get_rng_state().numpy().tobytes()).decode()
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        with staged_file(folder / self._file_name) as path:
            saved = {"format_version": 1, "batches": batches, "workers": workers, "random": random}
            path.write_text(json.dumps(saved), encoding="utf-8")

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Restore the random numbers once more, since `Trainer` did before its new data loader drew from them."""
        if random := self._resumed.pop("random", None):
            torch.set_rng_state(torch.frombuffer(bytearray(base64.b64decode(random)), dtype=torch.uint8))


def _packs_of(stream: TrainingStream, slots: list[int]) -> Iterator[EncodedRow]:
    yield from stream.packs(slots[0])
