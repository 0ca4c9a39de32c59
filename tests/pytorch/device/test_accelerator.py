"""What libraries ask of a device besides its operators."""

import copy
import pickle
import re
import time

import pytest
import torch
import torch.nn.functional as F
from support.files import python_without
from support.oracle import assert_same
from torch import nn

import pumice
from pumice.pytorch.device import transfers


@pytest.mark.slow
def test_a_generator_decides_the_draws_and_leaves_the_devices_own_alone():
    def draws(generator):
        on = {"device": "vk", "generator": generator}
        weights = torch.ones(4, 50, device="vk")
        made = (
            torch.randn(9, **on),
            torch.randint(99, (9,), **on),
            torch.multinomial(weights, 1, generator=generator),
        )
        return [x.tolist() for x in made]

    own, generator = torch.vk.get_rng_state(), torch.Generator("vk").manual_seed(1)
    copies = generator.clone_state(), pickle.loads(pickle.dumps(generator)), copy.deepcopy(generator)
    first = draws(generator)
    assert all(draws(x) == first for x in (*copies, torch.Generator(device="vk:0").manual_seed(1)))
    assert all(a != b for a, b in zip(draws(generator), first, strict=True))
    assert generator.device.type == "vk" and torch.equal(torch.vk.get_rng_state(), own)


def test_the_cpus_generators_are_as_they_were():
    generator = torch.Generator().manual_seed(1)
    assert type(generator) is type(torch.default_generator) and generator.device.type == "cpu"
    assert all(isinstance(x, torch.Generator) for x in (generator, torch.Generator("vk")))
    with pytest.warns(UserWarning, match="on the CPU"):
        drawn = torch.empty(5, device="vk").normal_(generator=copy.deepcopy(generator))
    assert torch.equal(drawn.cpu(), torch.empty(5).normal_(generator=generator))


def test_torchscript_still_knows_the_generator():
    def draw():
        generator = torch.Generator(device="cpu")
        generator.manual_seed(1)
        return torch.randn(2, generator=generator)

    assert torch.equal(torch.jit.script(draw)(), draw())


@pytest.mark.slow
def test_events_and_streams(device):
    x = torch.ones(512, 512, device="vk")
    (x @ x).cpu()
    start, middle, end = torch.vk.Event(True), *(torch.Event("vk", enable_timing=True) for _ in range(2))
    began = time.perf_counter()
    start.record()
    with torch.vk.stream(stream := torch.Stream("vk")):
        x @ x
    middle.record(stream)
    end.record()
    end.synchronize()
    assert end.query() and stream.query() and isinstance(end, torch.Event)
    assert 0 <= middle.elapsed_time(end) < start.elapsed_time(middle) <= (time.perf_counter() - began) * 1e3
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(stream.record_event())
    for waiting in stream, torch.accelerator.current_stream(), torch.vk.default_stream():
        (x + 1).record_stream(waiting)
        before = device.queue.submitted
        waiting.synchronize()
        assert device.queue.finished > before


@pytest.mark.parametrize("module", [torch.vk, torch.accelerator])
def test_memory_calls(module):
    module.empty_cache()
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    torch.empty(1 << 22, device="vk")
    assert (module.memory_allocated(), module.max_memory_allocated()) == (before, before + (4 << 22))
    reserved = module.memory_reserved()
    module.empty_cache()
    assert module.memory_reserved() <= reserved - (4 << 22) and module.max_memory_reserved() == reserved
    free, total = (torch.vk.mem_get_info if module is torch.vk else module.get_memory_info)()
    assert 0 < free <= total == torch.vk.get_device_properties(0).total_memory


def test_the_name(device):
    assert torch.vk.get_device_name() == torch.vk.get_device_name("vk:0") == device.info.name
    with pytest.raises(RuntimeError, match="no vk:1"):
        torch.vk.get_device_name(1)


def test_running_out_of_memory_empties_the_cache_and_can_be_survived():
    def floats(megabytes):
        return torch.ones(megabytes << 18, device="vk")

    torch.vk.set_per_process_memory_fraction(
        (torch.vk.memory_allocated() + (10 << 20)) / torch.vk.mem_get_info()[1]
    )
    try:
        floats(4)
        held = floats(7).requires_grad_()  # which fits only without the cached 4
        with torch.enable_grad():
            for work in lambda: held + 1, held.sum().backward:
                with pytest.raises(torch.OutOfMemoryError, match=r"out of memory\.") as caught:
                    work()
                assert isinstance(caught.value, pumice.OutOfMemoryError)
        assert floats(1).sum().item() == 1 << 18
    finally:
        torch.vk.set_per_process_memory_fraction(1.0)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 50, device="vk")


def test_pinned_memory_is_not_staged_and_keeps_the_promises_about_waiting(device, monkeypatch):
    values = torch.randn(600, 1024)
    pinned, back = values.pin_memory(), torch.empty_like(values).pin_memory()
    assert (
        pinned.is_pinned()
        and pinned[1:].is_pinned()
        and pinned.pin_memory() is pinned
        and not values.is_pinned()
    )
    if device.host_pages.lend(4096):  # else the driver cannot import pages
        monkeypatch.setattr(transfers, "put", None)
        monkeypatch.setattr(transfers, "fetch", None)
    torch.vk.synchronize()
    there = pinned[100:].to("vk", non_blocking=True)
    pinned.zero_()
    back[:500].copy_(there, non_blocking=True)
    assert torch.equal(back[:500], values[100:])


def test_pinning_keeps_any_layout():
    x = torch.randn(3, 4)
    for view in x.T, x[1:, ::2], x[0].expand(2, 4), x[:0], x[0, 0], x.half():
        pinned = view.pin_memory()
        assert (
            pinned.is_pinned()
            and pinned.stride() == view.stride()
            and torch.equal(pinned.to("vk").cpu(), view)
        )


def test_autocast_covers_what_cudas_does():
    theirs, ours = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{x}"))
        for x in ("CUDA", "PrivateUse1")
    )
    others = r"cudnn|flash_attention|dimname|Dimname|\.names|^(?!aten::)"  # CUDA's own, and named tensors'
    assert {name for name in theirs ^ ours if not re.search(others, name)} == set()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_autocast_gives_cudas_types_and_a_gradient(half):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    ours, there = copy.deepcopy(model).to("vk"), x.to("vk")
    with torch.enable_grad():
        with torch.autocast("vk", half):
            y = ours(there)
            lower = [
                y,
                y + y,
                y.sum(dtype=half),
                y.softmax(1, half),
                torch.dot(y[0], y[0]),
                torch.einsum("ij,kj", there, y),
            ]
            wide = [
                y.exp(),
                y.sum(),
                y.softmax(1),
                F.layer_norm(y, [8]),
                y.norm(),
                torch.dot(y[0], there[0]),
                model(x),
            ]
            assert {z.dtype for z in lower} == {half} and {z.dtype for z in wide} == {torch.float32}
            assert (there.double() @ there.double().T).dtype is torch.float64
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                F.binary_cross_entropy(there.sigmoid(), there.sigmoid())
            loss = F.cross_entropy(y, torch.arange(4, device="vk"))
        loss.backward()
        F.cross_entropy(model(x), torch.arange(4)).backward()
    assert_same(ours.weight.grad.cpu(), model.weight.grad, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.slow
def test_a_gradient_scaler_with_a_fused_optimiser(kind):
    def train(device):
        weight = torch.linspace(-1, 1, 8).to(device).requires_grad_()
        optimizer = kind([weight], 0.1, weight_decay=0.1, amsgrad=kind is torch.optim.Adam, fused=True)
        scaler, scales = torch.amp.GradScaler(device, growth_interval=2), []
        for factor in 1.0, 3.0, 1e38, 0.1:
            optimizer.zero_grad()
            with torch.enable_grad():
                scaler.scale((weight * weight).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return weight.cpu(), torch.tensor(scales)

    assert_same(train("vk"), train("cpu"))


def test_a_lazy_module():
    layer, x = nn.LazyConv1d(3, 2).to("vk").half().float(), torch.randn(1, 2, 5)
    assert_same(layer(x.to("vk")).cpu(), F.conv1d(x, layer.weight.cpu(), layer.bias.cpu()))


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune"])
@pytest.mark.slow
def test_plain_torch_compile_is_pumice(streamed, mode):
    compiled, x = torch.compile(lambda x: x.sin().cos() + 1, mode=mode), torch.randn(5)
    there = x.to("vk")
    torch.vk.synchronize()
    streamed.clear()
    result = compiled(there)
    torch.vk.synchronize()
    assert "pointwise" not in [getattr(command, "label", "") for command in streamed]  # which are eager's
    assert_same(result.cpu(), x.sin().cos() + 1)


def test_an_unknown_mode_is_refused():
    with pytest.raises(Exception, match="mode: got 'quick'"):
        torch.compile(torch.sin, backend="pumice", mode="quick")(torch.ones(1))


def test_a_trip_to_the_cpu_can_be_made_an_error(monkeypatch):
    x = torch.eye(3, device="vk")
    monkeypatch.setenv("PUMICE_FALLBACK", "0")
    for refused in x.frexp, lambda: pumice.compile(lambda x: x.frexp(), (x.cpu(),)):
        with pytest.raises(
            pumice.UnsupportedError, match=r"(?s)frexp.*PUMICE_FALLBACK=0|PUMICE_FALLBACK=0.*frexp"
        ):
            refused()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x[:2]
    monkeypatch.setenv("PUMICE_FALLBACK", "never")
    with pytest.raises(pumice.InputError, match="expected 0 or 1"):
        x.frexp()


@pytest.mark.slow
def test_work_on_the_cpu_does_not_open_the_device():
    code = """
import torch, pumice.eager
from pumice.pytorch.device import memory
torch.manual_seed(0), torch.accelerator.empty_cache(), torch.accelerator.max_memory_allocated()
list(torch.utils.data.DataLoader(torch.ones(4), pin_memory=True))
print(memory.is_open(), "torch._dynamo" in sys.modules)
"""
    assert python_without([], code).stdout == "False False\n"


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["imported first", "compiled first"])
def test_plain_compile_follows_a_view_in_place_in_its_first_trace(order):
    first, second = ["import pumice.eager", "compiled = torch.compile(model)"][::order]
    code = f"""
import torch
def model(x):
    y = x * 2
    y.unsqueeze_(1)
    return y.narrow(2, 0, y.shape[2] // 2) * y.dim()
{first}
{second}
x = torch.arange(120.0).view(3, 10, 4)
print(torch.equal(compiled(x.to("vk")).cpu(), model(x)))
"""
    assert python_without([], code).stdout == "True\n"
