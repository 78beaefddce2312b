"""Run by torchrun. Each rank prints which clips each framework gave its model."""

import contextlib
import itertools
import json
import os
import sys
import types
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from support.manual import blocks_of, run_python
from support.outside import ROOT
from torch.utils.data import DataLoader

import shardaudio as sa

FOLDER, URLS, _, MEETING = sys.argv[1:]


def numbers_in(batch):
    return [int(key[1:]) for key in batch["__key__"]]


def for_the_model(batch):
    numbers = torch.tensor(numbers_in(batch))
    return {**batch, "labels": numbers, "input_values": batch["audio"][:, :8]}


def make_loader(**options):
    clips = sa.WebDataset(URLS, shardshuffle=100).shuffle(6)
    batches = clips.audio_batches(max_seconds=0.5, mono=True).map(for_the_model)
    return sa.WebLoader(batches, **options)


def numbers_of(batches):
    return [batch["labels"].tolist() for batch in batches]


def stock_loader(**options):
    clips = sa.WebDataset(URLS, shardshuffle=100, **options).shuffle(6)
    return DataLoader(clips.map(lambda sample: int(sample["__key__"][1:])), batch_size=4)


def accelerate_prepare():
    def two_epochs(dispatches, **options):
        config = DataLoaderConfiguration(dispatch_batches=dispatches)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        loader = accelerator.prepare(stock_loader(**options))
        return [[batch.tolist() for batch in loader] for _ in range(2)]

    def refusal_of(read):
        try:
            return read()
        except ValueError as error:
            return str(error)

    def under_prepare(dataset):
        config = DataLoaderConfiguration(dispatch_batches=False)
        loader = DataLoader(dataset.map(lambda _: {"n": 0}), batch_size=1)
        return len(list(Accelerator(cpu=True, dataloader_config=config).prepare(loader)))

    return {
        "refusal": refusal_of(lambda: two_epochs(False)),
        "split twice": [
            refusal_of(lambda: two_epochs(False, nodesplitter=sa.split_by_node)),
            refusal_of(lambda: under_prepare(make_loader(steps=4))),
            refusal_of(lambda: under_prepare(make_loader(even="pad"))),
        ],
        "dispatched": two_epochs(True, nodesplitter=None, seed=0),
        "sliced": two_epochs(False, nodesplitter=None, seed=0),
    }


def saved_and_resumed(save, load):
    loader = make_loader(steps=8, gather_state=True, num_workers=1)
    batches = iter(loader)
    first = numbers_of(itertools.islice(batches, 3))
    save(loader)
    later = make_loader(steps=8, gather_state=True, num_workers=1)
    load(later)
    return {
        "first": first,
        "unbroken": numbers_of(batches) + numbers_of(loader),
        "resumed": numbers_of(later) + numbers_of(later),
    }


def accelerate_checkpoint():
    def accelerator_with(loader):
        accelerator = Accelerator(cpu=True)
        accelerator.register_for_checkpointing(loader)
        accelerator.wait_for_everyone()
        return accelerator

    return saved_and_resumed(
        lambda loader: accelerator_with(loader).save_state(f"{FOLDER}/accelerate"),
        lambda loader: accelerator_with(loader).load_state(f"{FOLDER}/accelerate"),
    )


def distributed_checkpoint():
    return saved_and_resumed(
        lambda loader: dcp.save({"data": loader}, checkpoint_id=f"{FOLDER}/dcp"),
        lambda loader: dcp.load({"data": loader}, checkpoint_id=f"{FOLDER}/dcp"),
    )


class Model(torch.nn.Module):
    """Its loss on a clip is the clip's number, and so is its prediction."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained_on = []

    def forward(self, input_values, labels):
        if self.training:
            self.trained_on.append(labels.tolist())
        return {"loss": labels.float().mean() + self.weight, "logits": labels[:, None].float()}


class Trainer(sa.TrainerMixin, transformers.Trainer):
    pass


class Seq2SeqTrainer(sa.TrainerMixin, transformers.Seq2SeqTrainer):
    pass


QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}


def trainer_resume():
    def train(name, options, checkpoint=None):
        arguments = transformers.TrainingArguments(
            f"{FOLDER}/{name}", max_steps=10, save_steps=1, gradient_accumulation_steps=2, **QUIET
        )
        model = Model()
        trainer = Trainer(model, arguments, train_dataset=make_loader(**options))
        trainer.train(checkpoint and f"{FOLDER}/{name}/checkpoint-{checkpoint}")
        return {"batches": model.trained_on, "weight": model.weight.item()}

    return {
        name: {str(at): train(name, options, at) for at in (None, 1, 3, 4, 7)}
        for name, options in {"steps": {"steps": 6}, "drop": {"even": "drop"}}.items()
    }


def trainer_evaluation():
    def count(results):
        return {"clips": len(results.label_ids)}

    arguments = transformers.TrainingArguments(f"{FOLDER}/evaluation", **QUIET)
    trainer = Trainer(
        Model(), arguments, eval_dataset=make_loader(even="pad"), compute_metrics=count
    )
    metrics = trainer.evaluate()
    output = trainer.predict(make_loader(even="pad"))
    return {
        "metrics": metrics,
        "predictions": output.predictions[:, 0].tolist(),
        "keys": trainer.prediction_keys,
    }


def seq2seq_generation():
    def with_tokens(batch):
        tokens = 3 + batch["labels"][:, None].repeat(1, 1 + len(batch["labels"]))
        return {"__key__": batch["__key__"], "input_ids": tokens, "labels": tokens}

    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    arguments = transformers.Seq2SeqTrainingArguments(
        f"{FOLDER}/seq2seq", predict_with_generate=True, generation_max_length=3, **QUIET
    )
    trainer = Seq2SeqTrainer(transformers.T5ForConditionalGeneration(config), arguments)
    batches = sa.WebDataset(URLS).audio_batches(3, mono=True).map(for_the_model).map(with_tokens)
    output = trainer.predict(sa.WebLoader(batches, even="pad"))
    return {"labels": (output.label_ids[:, 0] - 3).tolist(), "rows": len(output.predictions)}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.validated = Model(), []

    def training_step(self, batch):
        return self.model(batch["input_values"], batch["labels"])["loss"]

    def validation_step(self, batch):
        if not batch.get("__padding__"):
            self.validated += batch["labels"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def lightning_trainer(name, every_n_train_steps=1, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        f"{FOLDER}/lightning-{name}",
        "{step}",
        every_n_train_steps=every_n_train_steps,
        save_top_k=-1,
    )
    return lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=dist.get_world_size(),
        max_epochs=3,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def lightning_resume():
    def train(name, loader_options, trainer_options, step=None):
        module = Module()
        module.train_dataloader = lambda: make_loader(gather_state=True, **loader_options)
        checkpoint = step and f"{FOLDER}/lightning-{name}/step={step}.ckpt"
        lightning_trainer(name, **trainer_options).fit(module, ckpt_path=checkpoint)
        return {"batches": module.model.trained_on, "weight": module.model.weight.item()}

    one_pass = {"even": "drop"} if dist.get_world_size() > 1 else {}
    at_epochs_end = {"every_n_train_steps": None}
    cases = {
        "steps": ({"steps": 6}, {}, [1, 4, 5, 6, 7, 8]),
        "drop": (one_pass, {}, [1, 4, 5, 6, 7, 8]),
        "end of epoch": ({"steps": 3}, at_epochs_end, [3, 6]),
        "limit": (one_pass, {"limit_train_batches": 3}, [2, 3, 6]),
        "limit, end of epoch": (one_pass, {"limit_train_batches": 3, **at_epochs_end}, [3, 6]),
        "reload": ({"steps": 3}, {"reload_dataloaders_every_n_epochs": 1}, [3, 4, 6]),
    }
    return {
        name: {str(at): train(name, *options, at) for at in (None, *steps)}
        for name, (*options, steps) in cases.items()
    }


def lightning_validation():
    module = Module()
    lightning_trainer("validation").validate(module, make_loader(even="pad"), verbose=False)
    return module.validated


def manual():
    """Runs the page of recipes. Then its inference job is stopped in a line, and restarted."""
    os.chdir(FOLDER)
    page, module = ROOT / "docs/frameworks.md", types.ModuleType("manual")
    for block in blocks_of(page):
        run_python(block, page, module)

    model, calls, folder = module.Model(), itertools.count(), Path("restarted")

    def fail_soon(*inputs):
        if next(calls) == 2:
            raise InterruptedError
        return model(*inputs)

    with contextlib.suppress(InterruptedError):
        module.infer(folder, fail_soon)
    dist.barrier()
    if dist.get_rank() == 0:
        path = next(folder.iterdir())
        path.write_bytes(path.read_bytes()[:-5])
    dist.barrier()
    before = len(list(module.results_in(folder)))
    for _ in range(2):
        dist.barrier()
        module.infer(folder, model)
    dist.barrier()
    return {
        "predicted": sorted(module.loudness_of),
        "total": module.total,
        "before": before,
        "after": [result["key"] for result in module.results_in(folder)],
    }


SCENARIOS = [
    accelerate_prepare,
    accelerate_checkpoint,
    distributed_checkpoint,
    trainer_resume,
    trainer_evaluation,
    seq2seq_generation,
    lightning_resume,
    lightning_validation,
    manual,
]

if __name__ == "__main__":
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", MEETING, rank=rank, world_size=world_size)
    results = {scenario.__name__: scenario() for scenario in SCENARIOS}
    with open(f"{FOLDER}/{rank}.json", "w") as file:
        json.dump(results, file)
    dist.destroy_process_group()
