"""The two small tokenizers against their references, on one core: a text at a time, and in bulk."""

import json
from unittest import mock

from . import inputs
from .prediction import seconds


def local_gpt2(base):
    """tiktoken's GPT-2, built from the Hub's vocabulary instead of tiktoken's own download."""
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = json.loads(base.backend_tokenizer.to_str())["model"]["vocab"]
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in vocabulary.items() if rank < 50256}
    return tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256}
    )


def compare(name, theirs, ours, texts):
    from processors.encoding.tokenizing import PlainText

    plain = PlainText(ours)
    assert [theirs.encode(text) for text in texts] == [ours.encode(text) for text in texts]
    base = seconds(lambda: [theirs.encode(text) for text in texts])
    one_by_one, bulk = seconds(lambda: [ours.encode(text) for text in texts]), seconds(lambda: plain(texts))
    inputs.report(
        tokenizer=name,
        reference_texts_per_s=len(texts) / base,
        one_by_one=base / one_by_one,
        in_the_processors=base / bulk,
    )


def main():
    args = inputs.parser(__doc__, "the folder of bpe_tokenizer.py and twentyq_tokenizer.py").parse_args()
    inputs.one_core()
    from transformers import AutoTokenizer

    from processors import ByteTokenizer, RestrictedBPETokenizer

    texts = [record["state"]["sentence"] for record in inputs.read_set(args.data, "emobank")]
    compare(
        "ByteTokenizer",
        inputs.load_program(args.reference / "twentyq_tokenizer.py").TwentyQTokenizer(),
        ByteTokenizer(),
        texts,
    )
    base = AutoTokenizer.from_pretrained("openai-community/gpt2")
    with mock.patch("tiktoken.get_encoding", return_value=local_gpt2(base)):
        theirs = inputs.load_program(args.reference / "bpe_tokenizer.py").BPETokenizer()
    theirs.build_vocab(texts)
    compare("RestrictedBPETokenizer", theirs, RestrictedBPETokenizer.from_texts(texts, base=base), texts)


if __name__ == "__main__":
    main()
