"""Holds a model in eval mode for as long as any thread is answering with it."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ..model import PackedDecisionModel

_lock = threading.Lock()
_users: Counter[int] = Counter()
_were_training: set[int] = set()


@contextmanager
def answering(model: PackedDecisionModel) -> Iterator[None]:
    key = id(model)
    with _lock:
        _users[key] += 1
        if model.training or model.backbone.training:
            _were_training.add(key)
            model.eval()
    try:
        dtype = model.autocast_dtype
        with torch.no_grad(), torch.autocast(model.device.type, dtype) if dtype else nullcontext():
            yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                if key in _were_training:
                    _were_training.remove(key)
                    model.train()
