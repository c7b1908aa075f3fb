"""The unit of a bi-encoder's cost: a plain fp32 forward pass over texts, in length-sorted batches."""

import time
from unittest import mock

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer


class PlainEncoder:
    """Mean-pooled unit vectors, with nothing of ours."""

    def __init__(self, name):
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()

    @torch.no_grad()
    def __call__(self, texts):
        ids = self.tokenizer(texts, truncation=True, max_length=256)["input_ids"]
        vectors = torch.empty(len(texts), self.model.config.hidden_size)
        for chosen in torch.tensor(list(map(len, ids))).argsort().split(64):
            batch = self.tokenizer.pad({"input_ids": [ids[index] for index in chosen]}, return_tensors="pt")
            hidden = self.model(**batch)[0] * batch["attention_mask"][:, :, None]
            vectors[chosen] = torch.nn.functional.normalize(hidden.sum(1))
        return vectors


def timed(function, *args, **kwargs):
    """The result, and the CPU seconds that it took."""
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def cached_vectors():
    """A context in which each text is read once, since a frozen encoder gives it the same vector in every draw."""
    from processors.methods.biencoder.head import TextReader

    known, embed = {}, TextReader.embed

    def cached(reader, ids, sizes, is_state):
        texts = np.split(ids, sizes.cumsum()[:-1])
        if new := [at for at, text in enumerate(texts) if text.tobytes() not in known]:
            new_vectors = embed(reader, np.concatenate([texts[at] for at in new]), sizes[new], is_state[new])
            known.update(zip((texts[at].tobytes() for at in new), new_vectors))
        return torch.stack([known[text.tobytes()] for text in texts])

    return mock.patch.object(TextReader, "embed", cached)
