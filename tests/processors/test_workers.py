"""Workers that share out a data set give what one process gives."""

import os
import signal
from concurrent.futures.process import BrokenProcessPool

import pytest

import jev_dataset
from jev_dataset import JevError
from processors import ByteTokenizer, JevProcessor

from ..support.records import make_records, noul, write


def stored(folder, records):
    return jev_dataset.load(write(folder / "data.jsonl", records), split="train")


def files(rows):
    return {file["filename"]: os.stat(file["filename"]).st_mtime_ns for file in rows.cache_files}


@pytest.mark.filterwarnings("ignore:Not everything fits")
def test_shards_keep_the_order_and_are_cached_apart(tmp_path):
    data, seen = stored(tmp_path, make_records(23)), set()
    for part, limit in [(data, 99), (data, 9), (data.shuffle(seed=0), 99), (data.select(range(1, 23)), 99)]:
        processor = JevProcessor(ByteTokenizer(), max_state=limit)
        rows, wanted = processor.encode_dataset(part, 4, num_proc=2), processor.encode_dataset(part)
        assert (list(rows), rows.features, rows.split) == (list(wanted), wanted.features, wanted.split)
        written = files(rows)
        assert len(written) == 6
        assert seen.isdisjoint(written)
        assert files(processor.encode_dataset(part, 4, num_proc=2)) == written
        seen.update(written)


def test_other_options_of_map_still_apply(tmp_path):
    data = stored(tmp_path, make_records(5))
    rows = JevProcessor(ByteTokenizer()).encode_dataset(data, num_proc=2, keep_in_memory=True)
    assert (len(rows), rows.cache_files) == (5, [])


def test_the_first_bad_record_is_named_by_its_place_in_the_whole(tmp_path):
    long = noul(instructions="long " * 99)
    data = stored(tmp_path, [*[noul()] * 13, long, *[noul()] * 9, long])
    with pytest.raises(JevError) as caught:
        JevProcessor(ByteTokenizer(), max_len=99).encode_dataset(data, 2, num_proc=2)
    assert (caught.value.record, caught.value.question) == (13, "q")


class Killed(JevProcessor):
    def encode_batch(self, batch, indices=None):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_is_an_error_and_no_hang(tmp_path):
    with pytest.raises(BrokenProcessPool):
        Killed(ByteTokenizer()).encode_dataset(stored(tmp_path, [noul()] * 4), 1, num_proc=2)
