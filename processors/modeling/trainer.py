"""What the stock `Trainer` would get wrong without a word: it would smooth labels, or keep the worst checkpoint."""

from operator import itemgetter

from accelerate.state import AcceleratorState, DistributedType, is_initialized
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import default_compute_objective

from jev_dataset.errors import setting, warn

from ..batching.call_stack import search_direction

LOWER_IS_BETTER = ("nll", "brier", "ece", "mae", "rps")
HIGHER_IS_BETTER = ("accuracy", "macro_f1", "f1")


def refuse_label_smoothing(arguments: TrainingArguments) -> None:
    if arguments.label_smoothing_factor:
        name = setting("label_smoothing_factor")
        raise ValueError(f"{name} would replace the loss with one over tokens; use `soft` labels")


def refuse_untested_engine(uses_deepspeed: bool, fsdp_version: int | None) -> None:
    """Refuse the engines under which ranks whose batches take different numbers of passes would wait for ever."""
    if uses_deepspeed or fsdp_version == 1:
        engine = "DeepSpeed" if uses_deepspeed else "FSDP1"
        raise ValueError(f"{engine} is not supported, since it may hang; use DDP, or FSDP2 with fsdp_config version 2")


def check_engine() -> None:
    """Check the engine that accelerate runs in this process, if it runs one."""
    if is_initialized():
        state = AcceleratorState()
        fsdp_version = state.fsdp_plugin.fsdp_version if state.distributed_type == DistributedType.FSDP else None
        refuse_untested_engine(state.distributed_type == DistributedType.DEEPSPEED, fsdp_version)


def data_parallel_refused(gpus: int, program: str) -> ValueError:
    """Return the error for `DataParallel`, whose replicas would run the first GPU's kernels."""
    launch = f"torchrun --nproc-per-node {gpus} {program}"
    return ValueError(f"several GPUs need a process each: run `{launch}`, or use one with CUDA_VISIBLE_DEVICES=0")


def best_metric(arguments: TrainingArguments) -> str:
    """Return the metric that chooses the best checkpoint, without the name of its data set; or empty."""
    given = arguments.metric_for_best_model or ""
    return "macro_f1" if f"_{given}".endswith("_macro_f1") else given.rpartition("_")[2]


def set_metric_direction(arguments: TrainingArguments, quietly: bool = False) -> None:
    """Make `Trainer` keep the best checkpoint, and not the worst.

    `TrainingArguments` takes any metric whose name does not end in "loss" for one to maximise.
    """
    if best_metric(arguments) in LOWER_IS_BETTER and arguments.greater_is_better:
        arguments.greater_is_better = False
        if not quietly:
            warn(f"A lower {best_metric(arguments)} is better, so {setting('greater_is_better')} was set to false.")


def set_objective(trainer: Trainer) -> None:
    """Give a search for hyperparameters the NLL to lower, or the accuracy to raise. Its default adds up all metrics."""
    if getattr(trainer, "compute_objective", None) is default_compute_objective:
        trainer.compute_objective = itemgetter("eval_accuracy" if search_direction() == "maximize" else "eval_nll")
