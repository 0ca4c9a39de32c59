"""Several processes, a GPU each. They talk over the loopback address only."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import support
import torch
import torch.distributed as dist
from support.drivers import using
from support.torchrun import LOOPBACK, torchrun

import pumice.eager  # noqa: F401
from pumice.pytorch.device import indices
from pumice.vulkan import DeviceInfo

FOR_CUDA = """
import os, torch, torch.distributed as dist

rank = int(os.environ["LOCAL_RANK"])
assert torch.cuda.device_count() == 2 and torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(2, 1).cuda(), device_ids=[rank])
model(torch.tensor([rank], dtype=torch.int32)).sum().backward()
total = torch.tensor([rank + 1.0], device=f"cuda:{rank}")
dist.all_reduce(total, dist.ReduceOp.AVG, dist.new_group(backend="nccl"))
dist.barrier()
gradient = model.module.weight.grad
with open(f"{rank}.txt", "w") as file:
    print(gradient.device, torch.cuda.get_device_name()[:5], gradient.tolist(), total.item(), file=file)
dist.destroy_process_group()
"""
ON_THE_SECOND = """
import io, torch, pumice.eager

assert torch.vk.device_count() == 1
torch.save(torch.arange(2.0), file := io.BytesIO())
x = torch.load(io.BytesIO(file.getvalue()), map_location="vk:1")
y = torch.compile(lambda x: x + 1, backend="pumice", options={"device": 0})(x)
print(y.device, y.tolist(), pumice.tensor(x.cpu()).device.name[:5])
"""


@pytest.mark.slow
def test_collectives_training_and_a_peer_that_dies(tmp_path):
    script = Path(support.__file__).with_name("ranks.py")
    variables = {"PUMICE_DEVICE": "0"} | os.environ | LOOPBACK | {"LOCAL_WORLD_SIZE": "2"}
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    with ExitStack() as stack:
        ranks = []
        for rank, log in enumerate(logs):
            command = [sys.executable, "-P", script, tmp_path / "store", str(rank)]
            own, file = variables | {"LOCAL_RANK": str(rank)}, stack.enter_context(log.open("w"))
            ranks.append(stack.enter_context(subprocess.Popen(command, env=own, stderr=file)))
            stack.callback(ranks[-1].kill)
        assert [x.wait(600) for x in ranks] == [0, 7], "\n".join(x.read_text() for x in logs)


@pytest.mark.slow
def test_a_program_for_nccl_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(FOR_CUDA)
    torchrun(
        "-m", "pumice", "exec", "train.py", folder=tmp_path, variables=using("lavapipe26", "swiftshader")
    )
    places, names, results = zip(
        *((tmp_path / f"{x}.txt").read_text().split(" ", 2) for x in (0, 1)), strict=True
    )
    assert (places, set(names), results) == (
        ("vk:0", "vk:1"),
        {"Swift", "llvmp"},
        ("[[0.5], [0.5]] 1.5\n",) * 2,
    )


@pytest.mark.slow
def test_the_first_use_chooses_the_gpu_and_a_program_may_take_another():
    command, variables = [sys.executable, "-c", ON_THE_SECOND], using("lavapipe26", "swiftshader")
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.stdout == "vk:1 [1.0, 2.0] llvmp\n", done.stderr


def test_which_gpus_ranks_get(monkeypatch):
    kinds = "discrete", "discrete", "software"
    found = [DeviceInfo(at, f"GPU {at}", kind, "", 1, False) for at, kind in enumerate(kinds)]
    monkeypatch.setattr(indices, "devices", lambda: found)
    monkeypatch.delenv("PUMICE_DEVICE", raising=False)
    assert torch.vk.device_count() == 1
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert torch.vk.device_count() == 2 and indices.gpu(1) is found[1]
    with pytest.raises(RuntimeError, match=r"no vk:2: vk:0 is GPU 0; vk:1 is GPU 1\. Set PUMICE_DEVICE"):
        torch.vk.set_device(2)
    monkeypatch.setenv("PUMICE_DEVICE", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert torch.vk.device_count() == 3 and indices.gpu(2) == indices.gpu(0)


def test_a_group_of_one_serves_both_devices(monkeypatch):
    monkeypatch.setenv(*next(iter(LOOPBACK.items())))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which a group replaces
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        for device in "cpu", "vk":
            x, whole = torch.arange(3.0).to(device), torch.zeros(3).to(device)
            dist.all_gather([whole], x, async_op=True).wait()
            assert whole.tolist() == [0, 1, 2]
    finally:
        dist.destroy_process_group()
