"""Lets Hugging Face's `Trainer` read `WebLoader`s. transformers is imported on first use."""

from __future__ import annotations

import contextlib
import functools
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DistributedSampler

from ..errors import RankError, StateError
from ..resume._position import Position
from . import _map_style
from ._even import PADDING
from ._saving import position_to_save, state_at
from ._web_loader import WebLoader

STATE_FILE = "shardaudio_loader.json"

_Trainer: Any = object  # Tells type checkers that the other base has the methods called here.


class TrainerMixin(_Trainer):
    """Makes a `Trainer` or `Seq2SeqTrainer` take `WebLoader`s of finished batches as its data.

    Name it first, as in `class T(shardaudio.TrainerMixin, transformers.Trainer)`. Checkpoints then
    hold the loader's position, and padding batches count in no loss or metric. Other datasets are
    treated as ever.
    """

    prediction_keys: list[str] | None = None
    """The `__key__` of each row of the last evaluation or prediction, if its batches had them."""

    _training_batches: _TrainingBatches | None = None

    def get_train_dataloader(self) -> Any:
        """Return the batches of `train_dataset`, if that is a `WebLoader`."""
        if not isinstance(self.train_dataset, WebLoader):
            self._training_batches = None
            return super().get_train_dataloader()
        self._training_batches = _TrainingBatches(self, self.train_dataset)
        return self._training_batches

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the batches of `eval_dataset`, if that is or names a `WebLoader`."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]
        if isinstance(data, WebLoader):
            return _EvaluationBatches(self, data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the batches of `test_dataset`, if that is a `WebLoader`."""
        if isinstance(test_dataset, WebLoader):
            return _EvaluationBatches(self, test_dataset)
        return super().get_test_dataloader(test_dataset)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Return the result of Trainer's own method for `args` and `kwargs`.

        A resume skips no batches of a `WebLoader`, whose state says where to go on.
        """
        from transformers import trainer

        def skip_unless_ours(batches: Any, count: int) -> Any:
            return batches if isinstance(batches, _TrainingBatches) else skip(batches, count)

        # Only the newest Trainers have a method for this, but all call that function.
        skip = vars(trainer)["skip_first_batches"]
        with _replaced(trainer, skip_first_batches=skip_unless_ours):
            return super().train(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the loss of `model` on `inputs`, which is 0 for a padding batch.

        `args` and `kwargs` go to Trainer's own method.
        """
        if not isinstance(inputs, _PaddingInputs):
            return super().training_step(model, inputs, *args, **kwargs)
        # The ranks must all run the step, but the batch's clips have been trained on already.
        compute_loss = self.compute_loss
        with _replaced(self, compute_loss=lambda *a, **kw: 0 * compute_loss(*a, **kw)):
            return super().training_step(model, inputs, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the results for `dataloader`, without padding, and set `prediction_keys`.

        `args` and `kwargs` go to Trainer's own method.
        """
        self.prediction_keys = None
        if not isinstance(dataloader, _EvaluationBatches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        step = functools.partial(dataloader.predict, self.prediction_step)
        with (
            _replaced(self, prediction_step=step, gather_function=dataloader.gather),
            # It would divide each rank's loss by the tokens of all, those of padding included.
            _replaced(self.args, average_tokens_across_devices=False),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        self.prediction_keys = dataloader.keys if len(dataloader.keys) == dataloader.rows else None
        return output._replace(num_samples=dataloader.rows)

    # A callback would run only after the checkpoint counts as whole, and never learns of a resume.

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._training_batches is not None:
            self._training_batches.save(Path(output_dir, STATE_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self._training_batches is not None and not self.args.ignore_data_skip:
            self._training_batches.load(Path(checkpoint, STATE_FILE))


@contextlib.contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Unlike a method of the mixin, an attribute also comes before a subclass's own method."""
    own = vars(owner)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(earlier)


class _PaddingInputs(dict[str, Any]):
    """The model's inputs from a batch that `even="pad"` repeated."""


class _Batches:
    """What Trainer gets in place of a DataLoader."""

    def __init__(self, trainer: Any, loader: WebLoader) -> None:
        from transformers import DataCollatorWithPadding, default_data_collator

        _require_equal_steps(loader)
        self._trainer, self._loader = trainer, loader
        self._columns = None
        if trainer.args.remove_unused_columns:
            trainer._set_signature_columns_if_needed()
            self._columns = trainer._signature_columns
        collator = trainer.data_collator
        if collator is not default_data_collator and type(collator) is not DataCollatorWithPadding:
            warnings.warn(
                "data_collator is not applied to a WebLoader, whose batches are already made. "
                "Give it to the dataset's map().",
                stacklevel=2,
            )

    def __len__(self) -> int:
        """Trainer takes a TypeError to mean that there is no length."""
        return len(self._loader)

    def _inputs_of(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"Trainer needs batches that are dicts of the model's arguments, not "
                f"{type(batch).__name__}. Make them so with map()."
            )
        names = [name for name in batch if not (name.startswith("__") and name.endswith("__"))]
        inputs = {n: batch[n] for n in names if self._columns is None or n in self._columns}
        if not inputs:
            raise ValueError(
                f"The batch has {names}, and the model takes none of them. Rename them with "
                "map(), or pass remove_unused_columns=False."
            )
        return _PaddingInputs(inputs) if batch.get(PADDING) else inputs


def _require_equal_steps(loader: WebLoader) -> None:
    """Trainer does not split the loader, and its ranks wait for each other at every batch."""
    source, world_size = loader.pipeline[0], loader._lane().world_size
    if world_size == 1:
        return
    if isinstance(source, _map_style.DataLoader) and not _has_sampler(source):
        raise RankError(
            f"Each of the {world_size} ranks would read this whole dataset. Give its WebLoader "
            "sampler=DistributedSampler(dataset) to train, or sampler=range(rank, len(dataset), "
            "world_size) and even='pad' to evaluate."
        )
    if not (loader._steps or loader._even or _distributed_sampler(loader)):
        raise RankError(
            f"Trainer's {world_size} ranks must take equally many steps. Give WebLoader steps=N "
            "to train, or even='pad' to evaluate."
        )


def _has_sampler(source: _map_style.DataLoader) -> bool:
    return source.given_sampler is not None or (
        source.batch_size is None and source.batch_sampler is not None
    )


def _distributed_sampler(loader: WebLoader) -> DistributedSampler[Any] | None:
    sampler = getattr(loader.pipeline[0], "given_sampler", None)
    return sampler if isinstance(sampler, DistributedSampler) else None


class _TrainingBatches(_Batches):
    def __init__(self, trainer: Any, loader: WebLoader) -> None:
        super().__init__(trainer, loader)
        self._resumed_epoch: int | None = None
        self._epoch_offset = 0
        self._before_step: tuple[int, Position] | None = None

    def set_epoch(self, epoch: int) -> None:
        """After a resume, Trainer counts from 0 again if the loader has no length."""
        if self._resumed_epoch is not None:
            self._epoch_offset, self._resumed_epoch = self._resumed_epoch - epoch, None
        self._loader.set_epoch(epoch + self._epoch_offset)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._note_position()
        for batch in self._loader:
            yield self._inputs_of(batch)
            self._note_position()

    def _note_position(self) -> None:
        """A checkpoint on a signal may come after a step's batches were read, but not used."""
        step = self._trainer.state.global_step
        if self._before_step is None or self._before_step[0] != step:
            self._before_step = step, position_to_save(self._loader)

    def save(self, path: Path) -> None:
        position = position_to_save(self._loader)
        if self._before_step and self._before_step[0] == self._trainer.state.global_step:
            position = self._before_step[1]
        state = state_at(self._loader, position, gathers=True)
        if self._trainer.args.should_save:
            path.write_text(json.dumps(state), "utf-8")

    def load(self, path: Path) -> None:
        try:
            state = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StateError(
                f"{path} cannot be read ({error}), so the data cannot go on from that checkpoint. "
                "Take one that TrainerMixin saved without save_only_model, or pass "
                "ignore_data_skip=True to start the epoch again."
            ) from None
        self._loader.load_state_dict(state)
        self._resumed_epoch = state["epoch"]
        with contextlib.suppress(TypeError):
            self._resumed_epoch += state["step"] >= len(self)


class _EvaluationBatches(_Batches):
    """Gathers results whose number of rows differs between ranks, and leaves out padding."""

    def __init__(self, trainer: Any, loader: WebLoader) -> None:
        super().__init__(trainer, loader)
        if trainer.args.batch_eval_metrics:
            raise ValueError(
                "batch_eval_metrics must know which batch is the last, and a WebLoader does not "
                "say. Turn it off, and shrink the logits with preprocess_logits_for_metrics."
            )
        sampler: Any = _distributed_sampler(loader)
        if sampler and sampler.total_size != len(sampler.dataset):
            raise RankError(
                "This DistributedSampler repeats or drops clips, so an evaluation would not count "
                "each once. Give WebLoader sampler=range(rank, len(dataset), world_size) and "
                "even='pad'."
            )
        self.rows, self.keys = 0, list[str]()
        self._own_rows = 0
        self._is_padding = self._is_loss_next = False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        from transformers.trainer_pt_utils import find_batch_size

        self.rows, self.keys = 0, []
        for batch in self._loader:
            inputs = self._inputs_of(batch)
            keys = batch["__key__"] if isinstance(batch.get("__key__"), list) else []
            self._is_padding = isinstance(inputs, _PaddingInputs)
            self._own_rows = find_batch_size(inputs) or len(keys) or 1
            for rows, their_keys in self._of_each_rank((self._own_rows, keys)):
                self.rows += rows
                self.keys += their_keys
            yield inputs

    def predict(self, prediction_step: Any, *args: Any, **kwargs: Any) -> Any:
        results = prediction_step(*args, **kwargs)
        self._is_loss_next = results[0] is not None
        return results

    def gather(self, tensors: Any) -> Any:
        from accelerate.utils import send_to_device
        from transformers.trainer_pt_utils import nested_concat

        if self._is_loss_next:  # Trainer repeats it for a batch size that is not ours.
            tensors, self._is_loss_next = tensors[:1].repeat(self._own_rows), False
        return functools.reduce(nested_concat, self._of_each_rank(send_to_device(tensors, "cpu")))

    def _of_each_rank(self, value: Any) -> list[Any]:
        """Ranks that read the same share, as under tensor parallelism, count as one."""
        from accelerate.utils import gather_object

        own = [] if self._is_padding else [(self._loader._lane().rank, value)]
        return list(dict(gather_object(own)).values())
