"""The keywords of `train`. docs/training.md describes them, with their defaults."""

from collections.abc import Sequence
from typing import TypedDict

from jev_dataset.io.outputs import PathLike
from jev_dataset.tables.sources import TableSource

from ..options import LoadingOptions, TokenizingOptions


class TrainerOptions(TypedDict, total=False):
    """The usual fields of `TrainingArguments`. `train` takes the others too."""

    num_train_epochs: float
    max_steps: int
    learning_rate: float
    weight_decay: float
    warmup_steps: float
    lr_scheduler_type: str
    optim: str
    max_grad_norm: float
    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    gradient_accumulation_steps: int
    gradient_checkpointing: bool
    bf16: bool
    fp16: bool
    torch_compile: bool
    seed: int
    eval_strategy: str
    eval_steps: float
    save_strategy: str
    save_steps: float
    save_total_limit: int
    metric_for_best_model: str
    resume_from_checkpoint: str | bool
    logging_steps: float
    log_level: str
    report_to: str | list[str]
    disable_tqdm: bool
    dataloader_num_workers: int
    push_to_hub: bool
    hub_model_id: str
    hub_revision: str
    hub_private_repo: bool


class TrainOptions(TokenizingOptions, LoadingOptions, TrainerOptions, total=False):
    """These are `train`'s own, beside those for reading, encoding, loading and `Trainer`."""

    example: bool
    labels: TableSource | Sequence[PathLike] | None
    init_from: PathLike | None
    streaming: bool
    shuffle_buffer: int | None
    packing: bool
    token_budget: int | None
    shuffle_options: bool
    teacher_mix: float | None
    class_weight: str | None
    max_options: int | None
    lora_rank: int | None
    freeze_backbone: bool
    dropout: float
    drop_tokens: float | None
    head_learning_rate: float | None
    eval_split: str | None
    error_rate: float | None
    unfamiliar_rate: float | None
    early_stopping: int | None
