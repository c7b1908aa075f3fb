"""Tiny random checkpoints in other projects' layouts."""

import json

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from .zoo import make_backbone, make_tokenizer

KEV_MARKERS = ["<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>"]
K2_MARKERS = [f"reserved_special_token_{number}" for number in range(100, 105)]


def _base(name, markers, folder):
    tokenizer, backbone = make_tokenizer(), make_backbone(name, vocab_size=720)
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained(folder)
    backbone.save_pretrained(folder)
    head = {
        f"{side}.{part}": torch.randn(shape) / 4
        for side in "qk"
        for part, shape in (("weight", (8, 32)), ("bias", (8,)))
    }
    return tokenizer, backbone, head


def save_kev(folder, special_embeddings=False):
    tokenizer, backbone, head = _base("qwen3_5_text", KEV_MARKERS, folder / "base")
    tokens = {"embed_tokens": tokenizer.convert_tokens_to_ids(KEV_MARKERS)} if special_embeddings else None
    targets = ["q_proj", "in_proj_qkv", "down_proj"]
    config = LoraConfig(r=2, task_type="FEATURE_EXTRACTION", target_modules=targets, trainable_token_indices=tokens)
    adapted = get_peft_model(backbone, config)
    for parameter in adapted.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter) / 10
    adapted.save_pretrained(folder / "kev")
    saved = {"base": str(folder / "base"), "head": head, "lora": 2, "head_dim": 8, "temperature": 1.5}
    torch.save({**saved, "special_embeddings": special_embeddings}, folder / "kev/head.pt")
    return tokenizer, adapted.get_base_model().eval(), head


def save_k2_type(folder):
    tokenizer, backbone, head = _base("llama", K2_MARKERS, folder)
    save_file(head, folder / "pointer_head.safetensors")
    (folder / "decision_config.json").write_text(json.dumps({"temperature": 1.5, "max_len": 1500, "head_dim": 8}))
    return tokenizer, backbone, head


@torch.no_grad()
def answer_alone(tokenizer, backbone, head, markers, bos, state, instructions, options):
    """One question's probabilities, by a plain forward pass over texts that are already rendered."""
    opening, asking, option, end, decide = tokenizer.convert_tokens_to_ids(markers)
    ids, ends = [*bos, opening, *tokenizer.encode(state), asking, *tokenizer.encode(instructions)], []
    for text in options:
        ids += [option, *tokenizer.encode(text), end]
        ends.append(len(ids) - 1)
    hidden = backbone(input_ids=torch.tensor([[*ids, decide]]))[0][0]
    keys, query = hidden[ends] @ head["k.weight"].T + head["k.bias"], head["q.weight"] @ hidden[-1] + head["q.bias"]
    return (keys @ query / 8**0.5 / 1.5).softmax(0).tolist()
