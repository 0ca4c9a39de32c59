"""`offload=True`: weights that do not fit stay on the host."""

import copy
import gc
import pickle
from itertools import pairwise

import pytest
import torch
from support.commands import fails, succeeds
from support.language import prompt, small
from support.oracle import assert_same, check, compute_of, through_the_cpu
from support.small_buffers import limit_buffers
from torch import nn

import pumice
from pumice.runtime.compute_graph import release_unused
from pumice.vulkan import Barrier, Dispatch, Transfer

LAYER = 4 * (64 * 64 + 64)
X = torch.linspace(-2, 2, 256).view(4, 64)
ROWS = ({0: torch.export.Dim("rows")},)


def stack(count=12):
    return nn.Sequential(*(layer for _ in range(count) for layer in (nn.Linear(64, 64), nn.Tanh())))


def within(layers):
    return {"memory_limit": int(layers * LAYER), "offload": True}


def fetches(program):
    return [x for x in compute_of(program).recording({}).commands if isinstance(x, Transfer)]


@pytest.fixture(autouse=True)
def with_copy_commands(restrict):
    restrict(copies_wait=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pumice.export(stack(), (X,), path := tmp_path_factory.mktemp("offloading") / "stack.pumice")
    return path


@pytest.fixture
def loaded(saved):
    """Loads a stack of layers, which is quicker than compiling one, and checks its results."""
    with pumice.load(saved) as plain:
        want = plain(X)

    def load(**options):
        program = pumice.load(saved, **options)
        assert all(torch.equal(program(X), want) for _ in range(2))
        return program

    return load


@pytest.fixture
def taken(device):
    """What the heap has handed out since the test began, but for parameter blocks and padding."""

    def used():
        release_unused(device)
        return device.local_heap.used_bytes

    gc.collect()
    before = used()
    return lambda: used() - before - 2048


@pytest.mark.parametrize(("layers", "slots"), [(8, 3), (2.5, 2), (1.5, 1), (0.5, 0)])
def test_results_are_the_same_within_any_limit(loaded, taken, layers, slots):
    program = loaded(**within(layers))
    report = program.report
    assert report.weight_bytes + report.offloaded_bytes == 12 * LAYER
    assert report.ring_bytes == slots * LAYER
    assert (layers - 1) * LAYER < report.weight_bytes + report.ring_bytes + report.activation_bytes
    assert taken() <= report.weight_bytes + report.ring_bytes + report.activation_bytes <= layers * LAYER
    assert sum(x.source.size for x in fetches(program)) == report.offloaded_bytes * bool(slots)
    assert f"on the host, {'streamed through' if slots else 'read in place'}" in str(report)
    program.close()
    assert taken() <= 0


def test_it_must_be_asked_for_and_changes_nothing_where_all_fits(loaded):
    with pytest.raises(pumice.OutOfMemoryError, match=r"What would help: .*offload=True"):
        loaded(memory_limit=8 * LAYER)
    with pytest.raises(pumice.InputError, match="offload: got 'yes'"):
        loaded(offload="yes")
    assert loaded(**within(13)).report == loaded().report


def test_copies_run_beside_dispatches_and_add_no_barrier(loaded):
    plain, offloading = (compute_of(loaded(**given)).recording({}) for given in ({}, within(6)))
    kinds = [type(command) for command in offloading.commands]
    assert [kind for kind in kinds if kind is not Transfer] == list(map(type, plain.commands))
    assert (Dispatch, Transfer) in pairwise(kinds) and (Barrier, Transfer) not in pairwise(kinds)


def test_where_copies_would_wait_a_kernel_fetches_ahead_of_each_dispatch(restrict):
    """Of weights that are no whole vectors, and that take the kernel's loop several turns."""
    restrict(copies_wait=True)
    model = nn.Sequential(*(nn.Linear(301, 301) for _ in range(6)))
    program = check(model, x := torch.randn(4, 301), memory_limit=4 * 301 * 301 * 5, offload=True)
    commands = compute_of(program).recording({}).commands
    labels = [getattr(command, "label", type(command).__name__) for command in commands]
    assert "Transfer" not in labels and ("fetch", "matmul") in pairwise(labels)
    assert {before for before, label in pairwise(labels) if label == "fetch"} <= {"Barrier", "fetch"}
    assert len(program.profile(x).dispatches) == len(labels) - labels.count("Barrier") - labels.count("fetch")


def test_unified_memory_is_read_in_place(loaded, device, monkeypatch):
    monkeypatch.setattr(device, "shares_host_memory", True)
    program = loaded(**within(6))
    assert program.report.offloaded_bytes >= 6 * LAYER and not program.report.ring_bytes
    assert not fetches(program)


def test_a_table_leaves_first_and_only_its_rows_are_read():
    model = nn.Sequential(nn.Embedding(256, 64), stack(4))
    program = check(model, torch.tensor([3, 255]), **within(6))
    assert program.report.offloaded_bytes == model[0].weight.nbytes and not fetches(program)


def test_without_a_limit_it_leaves_some_of_the_device_free(loaded, device, taken):
    with pytest.MonkeyPatch.context() as patch:
        most = device.local_heap.used_bytes + 8 * LAYER
        patch.setattr(device, "free_bytes", lambda: most - device.local_heap.used_bytes)
        program = loaded(offload=True)
    assert program.report.offloaded_bytes and taken() <= 7 * LAYER


def test_weights_give_way_to_larger_inputs(taken, tmp_path):
    model = stack(6)
    program = pumice.compile(model, (torch.randn(2, 64),), dynamic_shapes=ROWS, **within(7))
    offloaded = []
    for rows in 2, 64, 128, 220, 3:
        assert_same(program(x := torch.randn(rows, 64)), model(x))
        offloaded.append(program.report.offloaded_bytes)
        assert taken() <= 7 * LAYER
        with pytest.raises(
            pumice.OutOfMemoryError, match=r"has room for 113.8 KiB with every weight offloaded"
        ):
            program(torch.randn(500, 64))
    assert offloaded == sorted(offloaded) and offloaded[0] == 0 and offloaded[-1] > 5 * LAYER
    program.save(tmp_path / "moved.pumice")
    assert_same(pumice.load(tmp_path / "moved.pumice")(x), model(x))


def test_activations_that_cannot_fit_are_refused():
    with pytest.raises(pumice.OutOfMemoryError, match=r"offloaded, the program needs 256.0 KiB") as caught:
        pumice.compile(stack(2), (torch.randn(512, 64),), **within(6))
    assert "smaller batch" in str(caught.value) and "offload=True" not in str(caught.value)


@pytest.mark.slow
def test_files_pickles_and_commands(loaded, tmp_path):
    program, x, path = loaded(**within(6)), X, tmp_path / "model.pumice"
    program.save(path)
    others = pickle.loads(pickle.dumps(program)), copy.deepcopy(program), pumice.load(path, **within(6))
    assert all(other.report == program.report for other in others)
    assert all(torch.equal(other(x), program(x)) for other in (*others, pumice.load(path)))
    assert len(program.profile(x).dispatches) == program.report.dispatches
    assert pumice.verify(stack(2), (x,), **within(1.5))
    fails("memory_limit leaves", *(command := ("bench", path, "--seconds", 0, "--memory-limit", 6 * LAYER)))
    succeeds(*command, "--offload")


class Tangled(nn.Module):
    """A convolution's packed weight, a tied one, one that is returned, state, and a part for the CPU."""

    def __init__(self):
        super().__init__()
        self.conv, self.tied, self.middle = nn.Conv1d(64, 64, 3, padding=1), nn.Linear(64, 64), stack(4)
        self.register_buffer("memory", torch.ones(4, 64))

    def forward(self, x):
        early = self.tied(self.conv((x + self.memory).T).T)
        late = self.tied(through_the_cpu(self.middle(early)))
        self.memory.copy_(late.tanh())
        return late + early, self.tied.weight.clone()


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
@pytest.mark.parametrize("layers", [pytest.param(2, marks=pytest.mark.slow), 7])
def test_state_tied_weights_and_cpu_parts(layers):
    program = pumice.compile(model := Tangled(), (x := torch.randn(4, 64),), **within(layers))
    assert program.report.offloaded_bytes
    for _ in range(2):
        assert_same(program(x), model(x))
        assert_same(copy.deepcopy(program)(x), copy.deepcopy(model)(x))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantised_weights(quantize):
    model, x = stack(6), torch.randn(2, 64)
    program = pumice.compile(model, (x,), quantize=quantize, **within(0.75))
    assert program.report.offloaded_bytes and program.report.ring_bytes
    assert torch.equal(program(x), pumice.compile(model, (x,), quantize=quantize)(x))


def test_shards_of_a_weight_are_streamed(monkeypatch):
    limit_buffers(monkeypatch, 2 * LAYER)
    program = check(nn.Linear(64, 512), x := torch.randn(4, 64), **within(4))
    assert fetches(program) and torch.equal(copy.deepcopy(program)(x), program(x))


def test_a_dispatch_that_is_cut_for_the_watchdog_fetches_once(restrict):
    restrict(watchdog_seconds=1e-5)
    program = check(stack(6), torch.randn(96, 64), **within(6))
    recording = compute_of(program).recording({})
    assert len(recording.buffers) > len(recording.nodes)
    assert sum(x.source.size for x in fetches(program)) == program.report.offloaded_bytes


@pytest.mark.slow
def test_torch_compile(taken):
    model = stack(6)
    compiled = torch.compile(model, backend="pumice", options=within(3))
    for rows in 2, 3, 50:
        assert_same(compiled(x := torch.randn(rows, 64)), model(x))
        assert taken() < 6 * LAYER
    for weight in model.parameters():
        weight.mul_(0.5)
    assert_same(compiled(x), model(x))


@pytest.mark.slow
def test_changed_weights_are_offloaded_again_without_a_limit(device, monkeypatch, taken):
    model, most = stack(6), device.local_heap.used_bytes + 4 * LAYER
    monkeypatch.setattr(device, "free_bytes", lambda: most - device.local_heap.used_bytes)
    compiled = torch.compile(lambda x: model(x), backend="pumice", options={"offload": True})
    for _ in range(2):
        model[0].weight.mul_(0.5)
        assert_same(compiled(X), model(X))
        assert taken() <= 4 * LAYER


@pytest.mark.slow
def test_a_language_model(taken):
    model = small("llama")
    limit = sum(x.nbytes for x in model.parameters())
    ours = pumice.CausalLM(model, 12, memory_limit=limit, offload=True)
    first, budget = ours.report.offloaded_bytes, ours._executable.budgets[0]
    for ids in prompt(5), prompt(5, batch=2), prompt(4):
        want = model.generate(ids, max_new_tokens=4, do_sample=False)
        assert torch.equal(ours.generate(ids, max_new_tokens=4), want) and budget.balance >= 0
    assert 0 < first < ours.report.offloaded_bytes
    other = pickle.loads(pickle.dumps(ours))
    assert other.report.offloaded_bytes == first and torch.equal(other.generate(ids, max_new_tokens=4), want)
