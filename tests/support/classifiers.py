"""Tiny random NLI models and rerankers, with tokenizers that frame a pair as BERT's or as RoBERTa's does."""

import torch
from tokenizers import processors as framing
from transformers import AutoConfig, AutoModelForSequenceClassification

from .zoo import APART_ONLY, ZOO, make_tokenizer

NLI = ["contradiction", "ENTAILMENT", "neutral"]
_BART = {"d_model": 32, "vocab_size": 704, "init_std": 0.15, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_BART |= {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")}
_OTHERS = {**APART_ONLY, "bart": _BART, "electra": ZOO["bert"][0], "albert": {**ZOO["bert"][0], "embedding_size": 16}}


def save_classifier(name, folder, labels=NLI, **changes):
    is_typed = name in ("bert", "electra", "albert")
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * is_typed]
    tokenizer = make_tokenizer(cls_token="<s>", sep_token="</s>", model_input_names=inputs)
    pair = "<s> $A </s> $B:1 </s>:1" if is_typed else "<s> $A </s> </s> $B </s>"
    tokenizer.backend_tokenizer.post_processor = framing.TemplateProcessing(
        "<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)]
    )
    settings = {**(_OTHERS.get(name) or ZOO[name][0]), "max_position_embeddings": 256, "pad_token_id": 1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **settings | changes, id2label=dict(enumerate(labels)))
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
