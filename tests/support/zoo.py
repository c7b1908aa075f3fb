"""Tiny random backbones of many architectures, and a tokenizer for them."""

import functools
import json

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from jev_dataset.example import example_records
from processors.encoding.small_tokenizers import texts_of

WINDOW = 8
_SIZE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 704,
    "initializer_range": 0.15,
}
_BERT = {**_SIZE, "intermediate_size": 48}
_GQA = {**_BERT, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
_MIXED = {**_GQA, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_LINEAR = {
    **_GQA,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}

# name: (settings, the path expected under the architecture's default attention)
ZOO = {
    "llama": (_GQA, "tiles"),
    "llama/dynamic-rope": (
        {
            **_GQA,
            "max_position_embeddings": 96,
            "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
        },
        "tiles",
    ),
    "qwen2": (_GQA, "tiles"),
    "qwen3": (_GQA, "tiles"),
    "qwen3_moe": ({**_GQA, **_EXPERTS}, "tiles"),
    "phi3": (_GQA, "tiles"),
    "phi3/longrope": ({**_GQA, "original_max_position_embeddings": 96, "rope_parameters": _LONG_ROPE}, "tiles"),
    "gpt2": ({**_SIZE, "n_positions": 96}, "tiles"),
    "gpt_neox": (_BERT, "tiles"),
    "opt": ({**_SIZE, "ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.15}, "tiles"),
    "deepseek_v3": ({**_BERT, **_LATENT, "num_key_value_heads": 4, "first_k_dense_replace": 2}, "tiles"),
    "falcon": (_SIZE, "mask"),
    "falcon/alibi": ({**_SIZE, "alibi": True}, "rows"),
    "mistral": ({**_GQA, "sliding_window": WINDOW}, "tiles"),
    "gemma2": ({**_MIXED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8}, "mask"),
    "gemma3_text": (_MIXED, "tiles"),
    "gemma4_text": (
        {**_MIXED, "global_head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 704},
        "tiles",
    ),
    "gpt_oss": ({**_MIXED, "initializer_range": 0.08, "num_local_experts": 2, "num_experts_per_tok": 1}, "mask"),
    "qwen3_5_text": (_LINEAR, "shared"),
    "qwen3_next": ({**_LINEAR, **_EXPERTS, "shared_expert_intermediate_size": 16}, "shared"),
    "lfm2": ({**_GQA, "layer_types": ["conv", "full_attention"]}, "shared"),
    "jamba": (
        {
            **_GQA,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 1,
            "num_experts_per_tok": 1,
            "use_mamba_kernels": False,
            "mamba_d_state": 4,
        },
        "rows",
    ),
    "mpt": (_SIZE, "rows"),
    "gpt_neo": (
        {**_SIZE, "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
        "rows",
    ),
    "llama4_text": (
        {**_GQA, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": WINDOW},
        "rows",
    ),
    "bloom": (_SIZE, "rows"),
    "mamba": ({"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 704, "state_size": 4}, "rows"),
    "bert": ({**_BERT, "max_position_embeddings": 96}, "tiles"),
    "roberta": ({**_BERT, "max_position_embeddings": 98}, "tiles"),
    "distilbert": ({**_SIZE, "hidden_dim": 48}, "tiles"),
    "modernbert": ({**_BERT, "local_attention": WINDOW, "global_attn_every_n_layers": 2, "pad_token_id": 0}, "tiles"),
    "mpnet": (_BERT, "rows"),
}
# These take no mask of ours, so only the bi-encoder runs them.
APART_ONLY = {"deberta-v2": {**_BERT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}}


@functools.cache
def _trained_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=704,
        special_tokens=["<s>", "<pad>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts_of(example_records()["train"][:200]), trainer)
    return backend.to_str()


def make_tokenizer(**options):
    options = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", **options}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained_tokenizer()), **options)


def make_backbone(name, attention=None, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name.split("/")[0], **{**(APART_ONLY.get(name) or ZOO[name][0]), **settings})
    return AutoModel.from_config(config, attn_implementation=attention).eval()


def save_backbone(name, folder, **settings):
    make_backbone(name, **settings).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


CHAT = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<s>assistant\n"


def make_language_model(name, **settings):
    """A causal model, and a chat tokenizer that has a token for each of the letters layout's labels."""
    config = make_backbone(name, **{"vocab_size": 720, **settings}).config
    spec = json.loads(_trained_tokenizer())
    for first, second in [("Y", "e"), ("Ye", "s"), ("N", "o"), (".", "Ċ"), ("Ċ", "Ċ")]:
        if first + second not in spec["model"]["vocab"]:
            spec["model"]["vocab"][first + second] = len(spec["model"]["vocab"])
            spec["model"]["merges"].insert(0, [first, second])
    # As Qwen's does, this lets a token span a full stop and the line end behind it.
    words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    backend = Tokenizer.from_str(json.dumps(spec))
    steps = [pre_tokenizers.Split(Regex(words), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokens = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "chat_template": CHAT}
    return AutoModelForCausalLM.from_config(config).eval(), PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)


def save_language_model(name, folder, **settings):
    for part in make_language_model(name, **settings):
        part.save_pretrained(folder)
    return str(folder)
