"""The examples, each against its real library and a stream in another process."""

import collections
import importlib
import os
import socket

import numpy as np
import pytest
import torch
from processes import ROOT

import gensocket
from gensocket.producers.dataset import DatasetProducer
from gensocket.status import shared_loaders

SIZE, BATCHES = 1442, 23


@pytest.fixture(scope="module")
def digits():
    from gensocket.producers.digits import Digits

    return {split: [*Digits(split)] for split in ("train", "test")}


def _serve(samples, name):
    gensocket.serve(DatasetProducer(dataset=samples), name)


@pytest.fixture(autouse=True)
def streams(processes, digits, stream_dir, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    processes.call(_serve, digits["train"], "default")
    processes.call(_serve, digits["test"], "val")


def accuracy(model, digits):
    batch = torch.utils.data.default_collate(digits["test"])
    return (model(batch["image"]).argmax(1) == batch["label"]).float().mean()


def test_a_plain_loop_learns_from_whole_epochs(digits, capsys):
    model = importlib.import_module("plain_pytorch").main()
    assert capsys.readouterr().out.count(f"{SIZE} samples") == 5
    assert accuracy(model, digits) > 0.9


def fit(**options):
    """Returns the trainer, and the indices that each stage saw in each epoch."""
    import lightning

    seen = collections.defaultdict(list)

    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, number):
            seen["train", trainer.current_epoch] += batch["index"].tolist()

        def on_validation_batch_start(self, trainer, module, batch, number):
            stage = "sanity" if trainer.sanity_checking else "val"
            seen[stage, trainer.current_epoch] += batch["index"].tolist()

    callbacks = [Watch(), *options.pop("callbacks", ())]
    main = importlib.import_module("lightning_trainer").main
    return main(callbacks=callbacks, logger=False, enable_progress_bar=False, **options), seen


def test_lightning_gets_whole_epochs_after_its_sanity_check():
    trainer, seen = fit(max_epochs=4)
    assert len(seen["sanity", 0]) == 2 * 64
    for epoch in range(4):
        assert sorted(seen["train", epoch]) == list(range(SIZE))
        assert sorted(seen["val", epoch]) == list(range(355))
    assert seen["train", 0] != seen["train", 1]
    assert trainer.callback_metrics["accuracy"] > 0.88


def test_lightning_can_limit_its_batches():
    trainer, seen = fit(max_epochs=3, limit_train_batches=5, limit_val_batches=1)
    assert trainer.global_step == 15
    epochs = [frozenset(seen["train", epoch]) for epoch in range(3)]
    assert [len(epoch) for epoch in epochs] == [5 * 64] * 3
    assert len(set(epochs)) == 3


@pytest.mark.parametrize("when", [{"every_n_train_steps": 30}, {"every_n_epochs": 1}], ids=str)
def test_lightning_resumes_on_the_sample_after_its_checkpoint(tmp_path, when):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    _, whole = fit(max_epochs=3, callbacks=[saver])
    step = when.get("every_n_train_steps", BATCHES)
    trainer, rest = fit(max_epochs=3, checkpoint=tmp_path / f"step={step}.ckpt")
    assert trainer.global_step == 3 * BATCHES
    assert rest["train", 1] == whole["train", 1][(step - BATCHES) * 64 :]
    assert rest["train", 2] == whole["train", 2]


def test_the_hugging_face_trainer_accumulates_over_whole_epochs(digits, monkeypatch):
    example = importlib.import_module("huggingface_trainer")
    seen, forward = [], example.Classifier.forward

    def watched(self, image, label, index):
        seen.extend(index.tolist())
        return forward(self, image, label, index)

    monkeypatch.setattr(example.Classifier, "forward", watched)
    trainer = example.main(disable_tqdm=True, save_steps=30)
    assert trainer.state.global_step == 5 * BATCHES
    assert [sorted(epoch) for epoch in np.reshape(seen, (5, SIZE))] == [list(range(SIZE))] * 5
    assert accuracy(trainer.model.net.cpu(), digits) > 0.88

    del trainer
    seen.clear()
    resumed = example.main("outputs/huggingface/checkpoint-30", disable_tqdm=True)
    assert resumed.state.global_step == 5 * BATCHES
    assert len(seen) == 4 * SIZE - 7 * 64


def _accelerate_rank(rank, port):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({key: str(value) for key, value in ranks.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1")
    seen, passes = [], gensocket.Consumer.__iter__

    def watched(self):
        for batch in passes(self):
            seen.extend(batch["index"].tolist())
            yield batch

    gensocket.Consumer.__iter__ = watched
    return importlib.import_module("accelerate_loop").main(epochs=8), seen


def test_two_accelerate_ranks_split_each_epoch_and_agree(processes, digits):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [processes.call(_accelerate_rank, rank, port) for rank in range(2)]
    (model, first), (twin, second) = (rank.receive() for rank in ranks)
    assert sorted(first[: SIZE // 2] + second[: SIZE // 2]) == list(range(SIZE))
    assert torch.equal(model[1].weight, twin[1].weight)
    assert accuracy(model, digits) > 0.88


def _accumulating_steps():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = []
    register_optimizer_step_post_hook(lambda *_: steps.append(1))
    importlib.import_module("accelerate_loop").main(epochs=2, accumulation=4)
    return len(steps)


def test_accelerate_ends_each_epoch_on_an_optimizer_step(processes):
    assert processes.call(_accumulating_steps).receive() == 2 * -(-BATCHES // 4)


def test_the_hugging_face_trainer_can_share_its_own_loader(digits):
    import transformers

    class SharingTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return gensocket.share(super().get_train_dataloader(), name="train")

    seen, model = [], importlib.import_module("huggingface_trainer").Classifier()
    model.register_forward_pre_hook(lambda _, a, k: seen.extend(k["index"]), with_kwargs=True)
    samples = [sample | {"index": index} for index, sample in enumerate(digits["test"])]
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 4, "report_to": "none"}
    arguments = transformers.TrainingArguments(disable_tqdm=True, save_strategy="no", **options)
    trainer = SharingTrainer(model, arguments, torch.utils.data.default_collate, samples)
    trainer.train()
    assert [loader["name"] for loader in shared_loaders()] == ["train"]
    assert trainer.state.global_step == 2 * 12
    assert [sorted(epoch) for epoch in np.reshape(seen, (2, 355))] == [list(range(355))] * 2


def _softmax_regression(step):
    example = importlib.import_module("numpy_and_jax")
    return example.main(getattr(example, step))


@pytest.mark.parametrize("step", ["numpy_step", "jax_step"])
def test_numpy_and_jax_learn(processes, digits, step):
    # In a child, because JAX's threads would make later forks of this process unsafe.
    weights = torch.tensor(processes.call(_softmax_regression, step).receive())
    assert accuracy(lambda images: images.flatten(1) @ weights, digits) > 0.88


def _steps_beside_a_second_source():
    from accelerate import Accelerator

    accelerator, steps = Accelerator(cpu=True, gradient_accumulation_steps=4), 0
    with gensocket.Server([torch.zeros(1)] * 100, "extra"), gensocket.Consumer("extra") as other:
        extra = iter(other)
        for _ in accelerator.prepare(torch.utils.data.DataLoader(range(6))):
            next(extra)
            with accelerator.accumulate():
                steps += accelerator.sync_gradients
    return steps


def test_a_consumer_inside_a_prepared_loaders_loop_leaves_it_the_epochs_end(processes):
    assert processes.call(_steps_beside_a_second_source).receive() == 2
