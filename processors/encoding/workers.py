"""`Dataset.map` on processes that each take the next small shard when they are free.

`map(num_proc=N)` gives each process a fixed share, so all wait for the one with the longest records or the slowest
core. It also pickles the function for each process in turn, where a forked one inherits it.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import datasets
from datasets.fingerprint import update_fingerprint

_SHARDS_A_PROCESS = 16
_map_shard: Callable[[int], Any]  # set in each worker


def can_share_out(data: datasets.Dataset) -> bool:
    """Workers must be safe to fork, and hand their rows back through the cache."""
    return sys.platform == "linux" and len(data) > 0 and bool(data.cache_files) and datasets.is_caching_enabled()


def _start_worker(map_shard: Callable[[int], Any]) -> None:
    global _map_shard
    _map_shard = map_shard
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive a fork
    datasets.disable_progress_bars()


def _work(start: int) -> Any:
    return _map_shard(start)


def share_out(data: datasets.Dataset, function: Callable[..., Any], num_proc: int, **options: Any) -> Any:
    """As `data.map(function, num_proc=num_proc, **options)`, for a batched function that takes indices."""
    batch = options["batch_size"]
    size = batch * -(-len(data) // (batch * num_proc * _SHARDS_A_PROCESS))
    fingerprint = update_fingerprint(data._fingerprint, function, {**options, "shard_size": size})

    def map_shard(start: int) -> Any:
        return data.select(range(start, min(start + size, len(data)))).map(
            lambda table, indices: function(table, [start + index for index in indices]),
            new_fingerprint=f"{fingerprint}_{start}",
            **options,
        )

    starts, shards = range(0, len(data), size), []
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(min(num_proc, len(starts)), fork, _start_worker, (map_shard,)) as pool:
        results = pool.map(_work, starts)
        with datasets.utils.tqdm(total=len(data), desc=options["desc"], unit=" examples") as bar:
            for start, shard in zip(starts, results):
                shards.append(shard)
                bar.update(min(size, len(data) - start))
    return datasets.concatenate_datasets(shards, split=data.split)
