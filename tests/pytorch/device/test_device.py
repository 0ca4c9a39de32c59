import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.files import python_without
from support.oracle import assert_same
from torch import nn

from pumice.runtime import watchdog


def test_factories_printing_and_reading():
    for make in (
        lambda **on: torch.zeros(2, 3, **on),
        lambda **on: torch.full((2,), 1.5, dtype=torch.half, **on),
        lambda **on: torch.arange(2, 11, 3, **on),
        lambda **on: torch.linspace(0, 1, 5, **on),
        lambda **on: torch.eye(3, **on),
        lambda **on: torch.tensor([[True], [False]], **on),
        lambda **on: torch.empty(0, 2, **on),
        lambda **on: torch.ones(3, **on).new_tensor(4),
    ):
        got, want = make(device="vk"), make()
        assert (got.device, got.dtype, got.tolist()) == (torch.device("vk", 0), want.dtype, want.tolist())
    assert repr(torch.tensor([0.5, 2], device="vk")) == "tensor([0.5000, 2.0000], device='vk:0')"
    assert f"{torch.tensor(1.25).vk():.1f}" == "1.2"
    assert (torch.vk.is_available(), torch.vk.device_count()) == (True, 1)
    with pytest.raises(RuntimeError, match="no vk:1"):
        torch.ones(1, device="vk:1")


def test_modules_keep_their_parameters_and_ties_and_are_saved():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()
    model[2].weight = weight = model[0].weight
    expected = copy.deepcopy(model)
    model.to("vk")
    assert model[2].weight is model[0].weight is weight and weight.device.type == "vk"
    torch.save(model.state_dict(), file := io.BytesIO())
    for place, device in (None, "vk"), ("cpu", "cpu"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert (
            loaded["0.weight"].device.type == device
            and loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr()
        )
    changed = {name: x + 1 for name, x in expected.state_dict().items()}
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        other.load_state_dict(changed)
        assert_same(other.cpu().state_dict(), changed)
    assert_same(model.cpu().state_dict(), expected.state_dict())


def test_storages():
    assert torch.UntypedStorage(12, device="vk").nbytes() == 12
    storage = torch.UntypedStorage([1, 2, 3], device="vk")
    assert storage.clone().fill_(7).cpu().tolist() == [7, 7, 7] and storage.new().nbytes() == 0
    assert storage.cpu().tolist() == [1, 2, 3]
    x = torch.arange(4.0, device="vk")
    assert x.resize_(2, 4)[0].tolist() == [0, 1, 2, 3]
    for misuse in lambda: storage.resize_(99), lambda: x.as_strided((99,), (1,)), x.numpy:
        with pytest.raises((RuntimeError, TypeError)):
            misuse()
    assert (torch.empty(0, device="vk").set_(storage[1:].clone()).numel(), storage[1:].cpu().tolist()) == (
        0,
        [2, 3],
    )


def test_memory_is_counted_reused_and_given_back(device):
    torch.vk.empty_cache()
    before, reserved = torch.vk.memory_allocated(), device.local_heap.reserved_bytes
    x = torch.empty(1 << 22, device="vk")
    view, address = x[5:], x.data_ptr()
    del x
    assert torch.vk.memory_allocated() - before == 4 << 22
    del view
    assert torch.vk.memory_allocated() == before and torch.empty(1 << 22, device="vk").data_ptr() == address
    torch.vk.empty_cache()
    assert device.local_heap.reserved_bytes == reserved
    with pytest.raises(Exception, match="bytes"):
        torch.empty(1 << 50, device="vk")


def test_a_signature_is_compiled_once_whatever_its_floats(plans):
    x = torch.randn(3, 5, 4)
    ours = x.to("vk")
    for step in range(1, 4):
        for y in x, ours:
            y[step - 1].addcdiv_(y[0] * 0.3 / (step / 7), y[1].exp() + step / 3, value=-1 / step)
        if step == 2:
            plans.clear()
    assert not plans
    assert_same(ours.cpu(), x)


def test_what_has_no_lowering_runs_on_the_cpu_with_one_warning():
    x = torch.randn(3, 3)
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            got = x.to("vk").nextafter(-x.to("vk")), torch.linalg.eig(x.to("vk"))[0]
    assert [y.device.type for y in got] == ["vk", "vk"]
    assert_same([y.cpu() for y in got], [x.nextafter(-x), torch.linalg.eig(x)[0]])
    assert [str(x.message).split()[2] for x in caught] == [
        "aten.nextafter.default",
        "aten.linalg_eig.default",
    ]


def test_numbers_in_the_place_of_tensors():
    x = torch.arange(1, 7)
    for apply in lambda x: x % 4, lambda x: 9 % x, lambda x: x & 3, lambda x: 2**x, lambda x: x.half() * 0.1:
        assert_same(apply(x.to("vk")).cpu(), apply(x))


def test_errors_are_pytorchs():
    x = torch.ones(2, 3, device="vk")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x
    for mixed in lambda: x + torch.ones(3), lambda: torch.tensor(1.0).add_(x.sum()):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(IndexError):
        x[torch.tensor([5], device="vk")].cpu()
    assert x[torch.tensor([1])].sum().item() == 3


def test_random_numbers_follow_the_seed_and_their_distributions():
    def draws():
        ones = torch.ones(20_000, device="vk")
        return [
            x.cpu()
            for x in (
                torch.rand_like(ones),
                torch.randn_like(ones),
                F.dropout(ones, 0.25),
                ones.bernoulli(0.1),
            )
        ]

    torch.vk.manual_seed(3)
    with torch.random.fork_rng(device_type="vk"):
        first = draws()
    assert_same(draws(), first)
    uniform, normal, dropped, coins = later = draws()
    assert not any(torch.equal(a, b) for a, b in zip(first, later, strict=True))
    torch.manual_seed(3)
    assert_same(draws(), first)
    assert uniform.min() >= 0 and uniform.max() < 1 and (uniform.histc(10, 0, 1) - 2000).abs().max() < 170
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03 and abs(normal.pow(4).mean() - 3) < 0.25
    assert abs(dropped.mean() - 1) < 0.02 and dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert abs(coins.mean() - 0.1) < 0.01
    assert (
        torch.stack([uniform[1:], uniform[:-1], first[0][1:], normal[1:]]).corrcoef() - torch.eye(4)
    ).abs().max() < 0.03


def test_other_random_operators_follow_the_devices_seed():
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="normal_"):
        orders = [
            (
                torch.vk.manual_seed(seed),
                torch.empty(20, dtype=torch.complex64, device="vk").normal_().tolist(),
            )[1]
            for seed in (1, 1, 2)
        ]
    assert orders[0] == orders[1] != orders[2] and torch.equal(torch.get_rng_state(), state)


def test_being_the_current_accelerator():
    loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True)
    assert [batch.to("vk", non_blocking=True).sum().item() for batch in loader] == [1, 5]
    torch.accelerator.synchronize()


def test_threads_and_backward_in_each():
    def gradient(scale):
        x = torch.full((9,), float(scale), device="vk", requires_grad=True)
        with torch.enable_grad():
            for _ in range(40):
                (x * x).sum().backward()
        return x.grad[0].item()

    assert gradient(1) == 80
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gradient, range(8))) == [80 * scale for scale in range(8)]


def test_a_backward_pass_before_the_import_and_a_clean_exit():
    code = (
        "import torch; torch.ones(1, requires_grad=True).sum().backward()\n"
        "import pumice; pumice.compile; assert not hasattr(torch, 'vk')\n"
        "import pumice.eager; x = torch.ones(2, device='vk', requires_grad=True)\n"
        "(x * 3).sum().backward(); print(x.grad.tolist()); y = x + 1"
    )
    done = python_without([], code)
    assert (done.returncode, done.stdout) == (0, "[3.0, 3.0]\n") and "Error" not in done.stderr


def test_another_package_holds_the_slot():
    code = "import torch; torch.utils.rename_privateuse1_backend('npu'); import pumice.eager"
    assert (
        'DeviceError: PyTorch has one slot for an outside device, and "npu"'
        in python_without([], code).stderr
    )


def test_a_long_operator_is_cut_for_the_watchdog(device, monkeypatch):
    monkeypatch.setattr(watchdog, "SUBMIT_SHARE", 1e-9)
    a, b = torch.randn(301, 77), torch.randn(77, 203)
    left, right, at = a.to("vk"), b.to("vk"), torch.arange(9000, 1, -1).clamp(max=301).to("vk")
    before = device.queue.submitted
    product = left @ right
    assert device.queue.submitted - before > 2
    assert_same(product.cpu(), a @ b)
    with pytest.raises(IndexError):
        left.index_select(0, at)[-1].cpu()


def test_integers_are_resampled_as_the_cpu_rounds_them():
    x = torch.randint(255, (2, 3, 4, 4), dtype=torch.uint8)
    for mode in "bilinear", "bicubic":
        with pytest.warns(UserWarning, match="fixed point"):
            assert_same(
                F.interpolate(x.to("vk"), (3, 3), mode=mode).cpu(), F.interpolate(x, (3, 3), mode=mode)
            )


def test_negative_integers_wrap_around_in_bytes():
    x, mask = torch.zeros(2, dtype=torch.uint8, device="vk"), torch.tensor([True, False]).to("vk")
    assert x.fill_(-3).masked_fill_(mask, -255).tolist() == [1, 253]
    with pytest.raises(RuntimeError, match="overflow"):
        x.fill_(-256)
