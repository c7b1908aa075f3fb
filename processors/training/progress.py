"""What a run shows: one bar, and none of the libraries' chatter unless the log level asks for it."""

import contextlib
import sys
from collections.abc import Iterator

import datasets
import transformers
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from jev_dataset.display.terminal import note


def is_verbose(arguments: TrainingArguments) -> bool:
    return arguments.log_level in ("detail", "debug", "info")


@contextlib.contextmanager
def quiet_libraries(arguments: TrainingArguments, large_data: bool) -> Iterator[None]:
    """Set the libraries' bars for a run, and restore them. Those of `datasets` stay where reading takes long."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Trainer prints its logs
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        if not is_verbose(arguments):
            if transformers.logging.is_progress_bar_enabled():
                transformers.logging.disable_progress_bar()
                stack.callback(transformers.logging.enable_progress_bar)
            if datasets.is_progress_bar_enabled() and not large_data:
                datasets.disable_progress_bars()
                stack.callback(datasets.enable_progress_bars)
        yield


class ProgressBar(TrainerCallback):
    """One bar with the loss and the time left. In a log file it is drawn twice a minute."""

    def __init__(self, hidden: bool) -> None:
        self._hidden = hidden
        self._bar: tqdm | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            bar_format="{l_bar}{bar}| step {n_fmt}/{total_fmt}, {remaining} left{postfix}",
            mininterval=0.1 if watched else 30,
            maxinterval=60,
            disable=self._hidden or not state.is_world_process_zero,
        )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._bar is not None:
            self._bar.update(state.global_step - self._bar.n)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        if "eval_nll" in logs and state.is_world_process_zero:
            figures = f"accuracy {logs['eval_accuracy']:.3f}, NLL {logs['eval_nll']:.3f}"
            note(f"Step {state.global_step:,}: validation {figures}.")
        # The closing entry has the mean loss, which is all that a run shorter than one logging interval gets.
        if self._bar is not None and (
            "loss" in logs or ("train_loss" in logs and not getattr(self._bar, "postfix", ""))
        ):
            self._bar.set_postfix_str(f"loss {logs.get('loss', logs.get('train_loss')):.3f}", refresh=False)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._bar is not None:
            self._bar.close()
