"""transformers' `Trainer` and accelerate, on a tiny model with dropout. Any trip to the CPU is an error."""

import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import torch
from support import training
from support.determinism import deterministic
from support.pages import ROOT
from support.pipelines import tokenizer
from support.torchrun import torchrun
from support.training import losses, trainer

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _training(fresh_accelerate):
    with torch.enable_grad(), deterministic():
        yield


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"), [("bf16", torch.bfloat16, 1e-2), ("fp16", torch.float16, 2e-3)]
)
def test_it_follows_the_cpu_with_accumulation_and_evaluation(tmp_path, precision, dtype, tolerance):
    whole_batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    want = losses(on_cpu := trainer(tmp_path, dropout=0, use_cpu=True, **whole_batches))
    assert on_cpu.model.device.type == "cpu" and not list(tmp_path.glob("*/vk_*"))
    ours, seen = trainer(tmp_path, dropout=0, **{precision: True}), set()
    ours.model.lm_head.register_forward_hook(lambda _module, _inputs, y: seen.add((y.device.type, y.dtype)))
    assert losses(ours) == pytest.approx(want, tolerance) and seen == {("vk", dtype)}


@pytest.mark.filterwarnings("ignore:.*activation_checkpointing_enable")
def test_recomputed_activations_meet_the_same_dropout(tmp_path):
    want, again = losses(trainer(tmp_path, bf16=True)), trainer(tmp_path, bf16=True)
    again.model.gradient_checkpointing_enable()
    assert losses(again) == want != losses(trainer(tmp_path, bf16=True, seed=1))


def test_resuming_lora_gives_the_same_losses(tmp_path):
    """From within an epoch and from its end. The scale starts too high, so its state matters."""

    def run(folder, checkpoint=None):
        made = trainer(tmp_path / folder, fp16=True, lora=True)
        made.accelerator.scaler = scaler = torch.amp.GradScaler("vk", 2.0**24, 2, 2.0**-14, growth_interval=2)
        return losses(made, checkpoint), scaler.get_scale()

    assert (want := run("whole"))[1] == 2.0**11
    for step in 1, 2:
        assert run("resumed", tmp_path / f"whole/checkpoint-{step}") == want
    (tmp_path / "whole/checkpoint-2/vk_rng_state_0.pth").unlink()
    with pytest.warns(UserWarning, match="vk_rng_state_0.pth"):
        assert run("resumed", tmp_path / "whole/checkpoint-2") != want


def test_a_killed_process_is_resumed_by_one_with_another_cache(tmp_path):
    line = [sys.executable, "-m", "support.training", tmp_path / "killed"]
    variables = {"PUMICE_CACHE": str(tmp_path / "cache"), "PUMICE_VALIDATE": "0"}
    done = subprocess.run(line, cwd=Path(training.__file__).parents[1], env=os.environ | variables)
    assert done.returncode == -signal.SIGKILL
    assert {x.name for x in (tmp_path / "killed").iterdir()} == {"checkpoint-1", "checkpoint-2"}
    resumed = losses(trainer(tmp_path / "killed", bf16=True), True)
    assert resumed == losses(trainer(tmp_path / "whole", bf16=True))


def test_accelerate_saves_the_generator_and_the_scaler(tmp_path):
    def steps():
        found = []
        for _ in range(2):
            optimizer.zero_grad()
            accelerator.backward(loss := model(torch.ones(4, 8, device=accelerator.device)).square().mean())
            optimizer.step()
            found.append((loss.item(), accelerator.scaler.get_scale()))
        return found

    scaling = accelerate.GradScalerKwargs(init_scale=4, growth_interval=3)
    accelerator = accelerate.Accelerator(mixed_precision="fp16", kwargs_handlers=[scaling])
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 8))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    first = steps()
    accelerator.save_state(tmp_path)
    want = steps()
    accelerator.load_state(tmp_path)
    assert accelerator.device.type == "vk" and steps() == want != first


def test_a_rank_joins_the_others(tmp_path, monkeypatch):
    """Its losses and its evaluation go through collectives, even in a group of one."""
    monkeypatch.setenv("LOCAL_RANK", "0")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        got = losses(rank := trainer(tmp_path, bf16=True))
        state = rank.accelerator.state
        assert (state.distributed_type, state.backend, state.device.type) == ("MULTI_GPU", "gloo", "vk")
    finally:
        torch.distributed.destroy_process_group()
    monkeypatch.delenv("LOCAL_RANK")
    assert got == pytest.approx(losses(trainer(tmp_path, bf16=True)), 1e-6)


def test_an_accelerate_that_knows_no_outside_device_warns(monkeypatch):
    monkeypatch.setattr(accelerate.state, "get_torch_accelerator_backend", lambda: (None, None))
    with pytest.warns(UserWarning, match="install 1.16"):
        assert accelerate.Accelerator().device.type == "cpu"


@pytest.fixture
def example(tmp_path):
    """Its command line, for a tiny model and one chat."""
    words = tokenizer()
    words.chat_template = "{% for x in messages %}{{ x.content }}_{% endfor %}"
    words.save_pretrained(tmp_path)
    training.model(dropout=0, n_positions=512, eos_token_id=0, vocab_size=len(words)).save_pretrained(
        tmp_path
    )
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    (tmp_path / "chats").write_text(json.dumps({"messages": chat}))
    options = "--data", tmp_path / "chats", "-o", tmp_path / "lora", "--steps", 25, "--learning-rate", 0.03
    return list(map(str, (ROOT / "examples/finetune_lora.py", tmp_path, *options, "--prompt", "hi")))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_example_learns_its_reply(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", example)
    runpy.run_path(example[0], run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1] == "y o"  # this tokenizer parts its tokens
    assert (tmp_path / "lora/adapter_model.safetensors").is_file()


def test_the_example_replies_once_under_torchrun(example, tmp_path):
    printed = torchrun(*example, folder=tmp_path, variables=os.environ | {"PUMICE_DEVICE": "0"})
    assert printed.splitlines().count("y o") == 1
    assert (tmp_path / "lora/adapter_model.safetensors").is_file()
