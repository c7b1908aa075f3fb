"""What accelerators need, checked with a pretend device and stand-ins."""

import threading
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, TrainingArguments

from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone, add_lora, train
from processors.attention import probe, tiles
from processors.scorers.packed import device_of
from processors.training.devices import tokens_that_fit

from ..support.oracle import assert_close, build, encode
from ..support.processes import python
from ..support.records import ROOT, make_records, noul
from ..support.zoo import ZOO, make_backbone, make_tokenizer


def test_data_parallel_is_refused_with_the_line_to_run(monkeypatch, tmp_path):
    model, processor = build()
    batch = JevCollator(processor)(list(encode(processor, make_records(3))))
    with pytest.raises(ValueError, match="torchrun --nproc-per-node"):
        model._replicate_for_data_parallel()(**batch)
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    with pytest.raises(ValueError, match=r"torchrun --nproc-per-node 2 -m processors\.cli train"):
        train(make_records(3), "tiny", tmp_path)


def test_switching_kernels_reaches_the_backbone_and_probes_it_again(monkeypatch):
    model, _ = build()
    monkeypatch.setattr(type(model.backbone), "use_kernels", True, raising=False)
    before = model.verdict
    assert model.use_kernels
    model.use_kernels = False
    assert model.backbone.use_kernels is False and model.verdict is not before


def test_a_mac_gets_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", lambda _, device: SimpleNamespace(device=device))
    assert (device_of(None), device_of("cpu")) == ("mps", "cpu")


def test_prediction_can_autocast(trained):
    exact, quick = (Predictor.from_pretrained(trained, autocast=dtype) for dtype in (None, "bfloat16"))
    gap = abs(exact(noul())["answers"]["q"]["noul"] - quick(noul())["answers"]["q"]["noul"])
    assert 0 < gap < 0.05 and quick.model.dtype == torch.float32


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the pretend device needs parts of torch that came with 2.13")
def test_every_method_on_a_pretend_gpu():
    """The pretend device uses private parts of torch, so a new release of that may need it mended."""
    python("-m", "pytest", "-q", "tests/support/on_device.py", cwd=ROOT)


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
