"""Training from a stream: each reader takes its own share, again and again, so that no rank runs dry first."""

import itertools
import random
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from datasets import Features, IterableDataset

from ..collator import EncodedRow

_BUFFER = 10_000


def _every_nth(table: pa.Table, indices: list[int], reader: int, readers: int) -> pa.Table:
    return table.filter(np.asarray(indices) % readers == reader)


def share_of(stream: IterableDataset, reader: int, readers: int) -> IterableDataset:
    """Return one reader's share of a stream.

    That is whole files where they divide evenly, and otherwise every n-th record.
    """
    if stream.num_shards % readers == 0:
        return stream.shard(readers, reader)
    options = {"batched": True, "with_indices": True, "fn_kwargs": {"reader": reader, "readers": readers}}
    return stream.with_format("arrow").map(_every_nth, features=stream.features, **options).with_format(None)


def _passes(sequences: IterableDataset, seed: int) -> Iterator[EncodedRow]:
    for number in itertools.count():
        shuffled = iter(sequences.shuffle(seed=seed + number, buffer_size=_BUFFER))
        head = list(itertools.islice(shuffled, _BUFFER))
        if not head:
            raise ValueError("the stream has fewer records than there are ranks and workers to read it")
        rng = random.Random(seed)
        while len(head) < _BUFFER:  # all of it is in memory, so it need not be read again
            yield from rng.sample(head, len(head))
        yield from itertools.chain(head, shuffled)


def endless(sequences: IterableDataset, seed: int) -> IterableDataset:
    return IterableDataset.from_generator(_passes, sequences.features, {"sequences": sequences, "seed": seed})


def _read(streams: list[IterableDataset]) -> Iterator[EncodedRow]:
    for sequences in zip(*streams):
        yield from sequences


def by_reader(build: Callable[[int], IterableDataset], readers: int) -> IterableDataset:
    """Return one stream with a shard for each reader, which is how accelerate and the data loader hand them out."""
    streams = list(map(build, range(readers)))
    return IterableDataset.from_generator(_read, Features(streams[0].features), {"streams": streams})
