"""A small student of a chat model, trained on its own answers or on the teacher's.

Both sides are `python -m gensocket.train` with reverse KL, the same prompts and as many steps.
Each student then answers held-out prompts, and is compared with the teacher's whole distribution.
"""

import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Row
from gensocket.producers.chat import Chat

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, THEIRS, UNTRAINED = "on-policy", "the teacher's answers", "untrained"
LAYERS = (*range(4), *range(8, 12), *range(24, 30))
STEPS, BATCH, TOKENS, RATE = 40, 4, 32, 3e-4
SAMPLING: dict[str, Any] = {"system": "", "max_new_tokens": TOKENS, "top_k": None}
QUESTIONS = (
    *("What is a {}?", "Describe a {}.", "Tell me about a {}."),
    *("Why buy a {}?", "Where can I find a {}?", "Write a line about a {}."),
)
THINGS = """
    bicycle piano candle ladder kettle camera garden boat clock blanket mirror pencil tent drum lamp
    basket hammer kite sofa wallet map bridge violin jacket spoon radio tractor pillow compass rope
    helmet bucket carpet stove guitar notebook fence bell umbrella telescope
""".split()  # noqa: SIM905
HELD_OUT_THINGS = 8


def student() -> Any:
    """Some of the teacher's layers, between its embeddings, which stay frozen."""
    model = _teacher()
    model.model.layers = torch.nn.ModuleList(model.model.layers[number] for number in LAYERS)
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = number
    model.config.num_hidden_layers = len(LAYERS)
    model.get_input_embeddings().requires_grad_(False)
    return model


def run(repeats: int, first_seed: int = 1) -> list[Row]:
    things = random.Random(0).sample(THINGS, len(THINGS))
    held_out, prompts = (
        [question.format(thing) for question, thing in itertools.product(QUESTIONS, some)]
        for some in (things[:HELD_OUT_THINGS], things[HELD_OUT_THINGS:])
    )
    teacher, model = _teacher(), student()
    teachers = _answers(teacher, held_out, first_seed)
    taught = _logprobs(teacher, teachers)
    own: dict[str, list[float]] = {OURS: [], THEIRS: [], UNTRAINED: []}
    other: dict[str, list[float]] = {name: [] for name in own}

    def score(name: str, seed: int) -> None:
        answers = _answers(model, held_out, seed)
        own[name].append(_reverse_kl(_logprobs(model, answers), _logprobs(teacher, answers)))
        other[name].append(_reverse_kl(_logprobs(model, teachers), taught))
        figures = f"{own[name][-1]:.3f} and {other[name][-1]:.3f}"
        print(f"{name}, seed {seed}: {figures}. {answers['text'][::11]}", flush=True)

    score(UNTRAINED, first_seed)
    for seed, name in itertools.product(range(first_seed, first_seed + repeats), (OURS, THEIRS)):
        model.load_state_dict(_trained(prompts, seed, on_policy=name == OURS))
        score(name, seed)
    work, unit = f"Reverse KL on {{}} answers to {len(held_out)} held-out prompts", "nats a token"
    note = f"{len(LAYERS)} of 30 layers; {STEPS} steps of {BATCH} answers of up to {TOKENS} tokens"
    return [
        Row(work.format("its own"), unit, own, THEIRS, at_most=1, note=note),
        Row(work.format("the teacher's"), unit, other, THEIRS),
    ]


def _trained(prompts: list[str], seed: int, on_policy: bool) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prompts.txt").write_text("\n".join(prompts))
        chat = [f"prompt_file={folder}/prompts.txt", "system=''", f"max_new_tokens={TOKENS}"]
        chat += ["top_k=null", "length=null", f"batch_size={BATCH}"]
        chat += ["follow=true", "max_staleness=0"] if on_policy else []
        command = [
            *(sys.executable, "-m", "gensocket.train", "task=distill", "kl=reverse"),
            *("producer=teacher", f"producer.model={TEACHER}", "producer.output=logits"),
            *("producer@producer.source=chat", *(f"producer.source.{key}" for key in chat)),
            *("~model", "+model._target_=benchmarks.on_policy.student", f"optimizer.lr={RATE}"),
            *(f"max_steps={STEPS}", "schedule=cosine", f"data_seed={seed}", "eval_steps=0"),
            *(f"publish_every={1 if on_policy else 'null'}", f"hydra.run.dir={folder}"),
            *("+optimizer.fused=true", "connect_timeout=600"),
        ]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[1], stdout=sys.stderr)
        return torch.load(Path(folder, "checkpoint.pt"))["model"]


def _answers(model: Any, prompts: list[str], seed: int) -> dict[str, Any]:
    with contextlib.closing(
        Chat(model=TEACHER, prompts=prompts, learner=model, **SAMPLING)
    ) as chat:
        chat.setup(torch.device("cpu"), seed)
        return chat.make(list(range(len(prompts))), 0)


@torch.no_grad()
def _logprobs(model: Any, answers: dict[str, Any]) -> torch.Tensor:
    """Of every token, at each place of the answers."""
    states = model.model(answers["input_ids"], answers["attention_mask"]).last_hidden_state
    return model.lm_head(states[:, :-1][answers["labels"][:, 1:] >= 0]).log_softmax(-1)


def _reverse_kl(students: torch.Tensor, teachers: torch.Tensor) -> float:
    return (students.exp() * (students - teachers)).sum(-1).mean().item()


def _teacher() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
