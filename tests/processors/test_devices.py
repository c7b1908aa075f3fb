"""What accelerators need, checked with replicas and stand-ins."""

import threading
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone, add_lora
from processors.attention import probe, tiles
from processors.training.memory import tokens_that_fit

from ..support.oracle import assert_close, build, encode
from ..support.records import make_records, noul
from ..support.zoo import ZOO, make_backbone, make_tokenizer


def replica_of(module):
    """As `torch.nn.parallel.replicate` makes it: the weights are plain attributes."""
    copy = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        copy._modules[name] = child and replica_of(child)
    for name, parameter in module._parameters.items():
        setattr(copy, name, parameter if parameter is None else parameter * 1)
    return copy


@pytest.mark.parametrize(
    "name, layout", [(name, "sequential") for name in ("llama", "gemma2", "lfm2", "bert")] + [("bert", "bi-encoder")]
)
def test_a_data_parallel_replica_runs(name, layout):
    model, processor = build(name, layout=layout)
    batch, replica = JevCollator(processor)(list(encode(processor, make_records(3)))), replica_of(model)
    assert not list(replica.parameters())
    assert_close(replica(**batch).logits, model(**batch).logits)


def test_the_budget_follows_the_model_and_the_free_memory(monkeypatch):
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 128}
    config = AutoConfig.for_model("qwen3", **shape, num_hidden_layers=28)
    model = SimpleNamespace(config=SimpleNamespace(text_config=config))
    model.parameters = lambda: [torch.empty(600_000_000, device="meta", requires_grad=True)]

    def budget(gigabytes, **changed):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gigabytes << 30, 80 << 30))
        given = dict.fromkeys(["bf16", "fp16", "fsdp", "gradient_checkpointing"], False) | changed
        device = {"device": torch.device("cuda"), "world_size": 1, "per_device_train_batch_size": 1}
        return tokens_that_fit(model, SimpleNamespace(**device, **given))

    assert (
        budget(8) < budget(16) < budget(24) < budget(24, gradient_checkpointing=True) == budget(80, bf16=True) == 16384
    )
    assert budget(24) / 16384 * 57 + 9 < 24  # 16,384 tokens take about 57 GiB, and the weights and optimizer 9


def test_tiles_keep_cudnn_out(monkeypatch):
    monkeypatch.setattr(tiles, "attend", lambda *_, **__: torch.backends.cuda.cudnn_sdp_enabled())
    states = torch.empty(1, 1, 1, 1, device="meta")
    assert tiles._forward(None, states, states, states, None, jev_plans=[None])[0] is False


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text", "bert", "mamba"])
def test_the_probe_widens_one_layer_at_a_time(name):
    backbone, widest = make_backbone(name).bfloat16(), []
    layers = next(each for each in backbone.modules() if isinstance(each, torch.nn.ModuleList))
    before = {key: value.clone() for key, value in backbone.state_dict().items()}
    for module in (each for layer in layers for each in layer.children()):
        module.register_forward_pre_hook(
            lambda *_: widest.append(sum(next(layer.parameters()).dtype == torch.float32 for layer in layers))
        )
    assert probe.choose_path(backbone).path.name == ZOO[name][1] and set(widest) == {1}
    assert all(
        value.dtype == before[key].dtype and value.equal(before[key]) for key, value in backbone.state_dict().items()
    )


def test_lora_finds_subclasses_and_the_device_map_shows():
    class Quantized(torch.nn.Linear):
        pass

    backbone, processor = make_backbone("llama"), JevProcessor(make_tokenizer())
    for module in backbone.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Quantized
    backbone.hf_device_map = {"": "cpu"}
    adapted = add_lora(PackedDecisionModel.from_backbone(backbone, processor), processor, 2)
    assert sum("lora_A" in name for name, _ in adapted.named_parameters()) == 14 and adapted.hf_device_map == {
        "": "cpu"
    }


@pytest.mark.parametrize("name", ["falcon", "llama4_text", "gpt_oss"])
def test_lora_leaves_other_subclasses_working(name):
    model, processor = build(name)
    batch = JevCollator(processor)(list(encode(processor, make_records(2))))
    wanted = model(**batch).logits
    assert_close(add_lora(model, processor, 2)(**batch).logits, wanted)


def test_an_older_transformers_is_named_as_the_cause(monkeypatch):
    backbone = make_backbone("qwen3_5_text")
    monkeypatch.setattr(probe, "transformers", SimpleNamespace(__version__="5.17.0"))
    monkeypatch.setattr(backbone, "forward", lambda **_: 1 / 0)
    with pytest.raises(UnsupportedBackbone, match="CUDA kernels.*5.27"):
        probe.choose_path(backbone)
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "True")
    with pytest.raises(UnsupportedBackbone, match="cpu_ram_efficient_loading needs transformers 5.27"):
        probe.choose_path(backbone)


def test_threads_never_see_train_mode():
    model, processor = build("gpt2")
    predictor, inside, first_done, modes = Predictor(model.train(), processor), threading.Event(), threading.Event(), []
    slow = threading.Thread(target=predictor, args=[noul()])

    def pause(*_):
        if threading.current_thread() is slow:
            inside.set()
            first_done.wait(30)
            modes.append(model.backbone.training)
        else:
            slow.start()
            inside.wait(30)

    model.backbone.register_forward_pre_hook(pause)
    predictor(noul())
    first_done.set()
    slow.join()
    assert modes == [False] and model.training
