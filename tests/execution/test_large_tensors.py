"""Programs whose tensors are larger than one buffer, on a device whose buffers are made small."""

import copy
from dataclasses import replace

import pytest
import torch
from support.language import prompt, small
from support.oracle import assert_same, check, compute_of, kernels, through_the_cpu
from support.small_buffers import largest_buffer, limit_buffers
from torch import nn
from torch.nn import functional as F

import pumice
from pumice import passes
from pumice.execution import oversize
from pumice.ir import ops
from pumice.lowering import grouped
from pumice.passes.sharding import Limit, WeightShards
from pumice.program.saving import TYPICAL_GPU
from pumice.pytorch.capture import capture

LIMIT = 16 << 10


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    limit_buffers(monkeypatch, LIMIT)


def check_sharded(model, *args, **options):
    program = check(model, *args, **options)
    assert largest_buffer(program._main) <= LIMIT
    return program


def test_a_graph_within_the_limit_is_left_as_it_is(monkeypatch):
    def fused_away(x):
        return (x[:, None] * x).amax(1)

    monkeypatch.setattr(oversize, "shard", lambda *_: pytest.fail("it was sharded"))
    for function, x in (torch.neg, torch.randn(LIMIT // 4)), (fused_away, torch.randn(100)):
        program = check(function, x)
        assert program._main._variants[0].schedule.graph is program._main.graph


def test_inputs_and_outputs():
    def function(x):
        return x.T + 1, x[:14], x[:14].clone()

    x = torch.randn(71, 71).T  # whose shards do not start at multiples of 16 bytes
    program = check_sharded(function, x)
    large, first, second = program(pumice.tensor(x))
    first.copy_(0)
    assert_same([torch.from_numpy(y.numpy()) for y in (large, second)], function(x)[::2])


def test_a_fault_reaches_a_large_result_on_the_device():
    table, rows = torch.randn(4, 70), torch.arange(70) % 4
    program = check_sharded(lambda at: table[at], rows)
    result = program(pumice.tensor(rows + 1))
    for _ in range(2):
        with pytest.raises(IndexError):
            result.numpy()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.partly_read = nn.Parameter(torch.randn(256, 20)), nn.Parameter(torch.randn(256, 20))

    def forward(self, ids):
        return (self.table[ids] + self.partly_read[:3]) @ self.table.T


def test_weights_are_saved_whole(tmp_path):
    model, ids = Tied(), torch.tensor([0, -1, 130])
    paths = [tmp_path / name for name in ("exported", "compiled", "loaded")]
    pumice.export(model, (ids,), paths[0])
    program, want = check_sharded(model, ids), model(ids)
    with pytest.raises(IndexError):
        program(torch.tensor([0, 256, 1]))
    # No kernel copies a weight: the table is looked up, and then each of its shards is multiplied.
    assert (
        max(x.type.nbytes for x in compute_of(program).values if x.role.name == "ACTIVATION") == want.nbytes
    )
    for parameter in model.parameters():
        parameter.zero_()
    program.save(paths[1])
    loaded = pumice.load(paths[1])
    loaded.save(paths[2])
    assert len({path.read_bytes() for path in paths}) == 1
    assert_same(loaded(ids), want)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.randn(256, 20))

    def forward(self, at, row):
        self.rows[at] += row
        return self.rows[::50, 0].clone()


def test_state():
    eager, first, second = Cache(), *((torch.tensor(at), torch.randn(2, 20)) for at in ([0, 250], [100, 0]))
    program, start = pumice.compile(eager, first), copy.deepcopy(eager)
    assert_same(program(*first), eager(*first))
    assert largest_buffer(program._main) <= LIMIT
    twin = copy.deepcopy(program)
    assert_same([program(*second), twin(*second)], [eager(*second)] * 2)
    twin.reset()
    assert_same(twin(*second), start(*second))


@pytest.mark.filterwarnings("ignore:Pumice runs")
def test_operators_on_the_cpu_see_whole_tensors():
    def function(x):
        y = through_the_cpu(x + 20 * torch.eye(70))
        return y, y * 2, torch.linalg.ldl_factor(x @ x.T + 99 * torch.eye(70)).LD[-1]

    program = check_sharded(function, torch.randn(70, 70), fallback=True)
    assert "aten.cat.default" not in program.report.cpu_ops and len(program.report.cpu_ops) == 2


@pytest.mark.parametrize("example", [3, pytest.param(300, marks=pytest.mark.slow)])
def test_dynamic_sizes_on_both_sides_of_the_limit(example):
    def function(x):
        return x - x.amax(0)

    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = pumice.compile(function, (torch.randn(example, 16),), dynamic_shapes=shapes)
    for rows in 300, 5, 300, 256:
        x = torch.randn(rows, 16)
        assert_same(program(x), function(x))
    assert len(program._main._variants) == 2
    assert [x.arena_bytes for x in program._main._variants[1].schedule.computes] == [0]


@pytest.mark.slow
def test_sizes_stay_dynamic_if_static_axes_can_be_cut():
    def function(x):
        return x - x.amax(0)

    shapes = ({1: torch.export.Dim.DYNAMIC},)
    program = pumice.compile(function, (torch.randn(16, 300),), dynamic_shapes=shapes)
    for columns in 300, 333, 5:
        x = torch.randn(16, columns)
        assert_same(program(x), function(x))
    assert len(program._main._variants) == 1


def test_a_large_dynamic_image_gets_fixed_sizes():
    layer, shapes = nn.Conv1d(16, 16, 3), ({2: torch.export.Dim.DYNAMIC},)
    graph, signature = capture(layer, (torch.randn(1, 16, 300),), {}, dynamic_shapes=shapes)
    limit = Limit(LIMIT, 2**31 - 1, signature.typical_sizes)
    found = oversize.sharded_if_oversize(graph, limit, [TYPICAL_GPU], WeightShards())
    assert found.is_specialized


def test_what_cannot_be_sharded_is_named_and_other_sizes_still_run():
    shapes, x = ({0: torch.export.Dim.DYNAMIC},), torch.randn(9)
    program = pumice.compile(lambda x: x.sort()[0], (x,), dynamic_shapes=shapes)
    with pytest.raises(
        pumice.UnsupportedError, match=r"float32\[5000\] is too large .* 16.0 KiB.*sort.* chunks"
    ):
        program(torch.randn(5000))
    assert_same(program(x), x.sort()[0])


@pytest.mark.slow
def test_windows_with_halos():
    def function(x, weight):
        # The second reaches so far into its padding that some shards read nothing.
        far = F.conv1d(x[0, :, :2].flatten(1)[None], weight[:, :, 0], padding=500)
        return F.conv2d(x, weight, padding=1), far, F.max_pool2d(x, 3, 2, 1)

    check_sharded(function, torch.randn(1, 4, 36, 36), torch.randn(4, 4, 3, 3))


@pytest.mark.slow
def test_enlarged_images_are_cut():
    def function(x):
        larger = F.conv2d(F.interpolate(x, scale_factor=2), weight, padding=1)
        return larger, F.conv_transpose2d(x, weight, stride=2)

    weight = torch.randn(4, 4, 3, 3)
    check_sharded(function, torch.randn(1, 4, 17, 16))


@pytest.mark.slow
def test_causal_attention_is_cut_between_queries():
    def function(query, key):
        return F.scaled_dot_product_attention(query, key, key, is_causal=True)

    check_sharded(function, torch.randn(1, 1, 320, 16), torch.randn(1, 1, 200, 16))


def test_written_out_attention_stays_fused():
    def function(query, key):
        return (query @ key.mT).tanh().softmax(-1) @ key

    graph, _ = capture(function, tuple(torch.ones(8, 4096, 64).half() for _ in range(2)), {})
    device = replace(TYPICAL_GPU, float16=True)
    found = oversize.sharded_if_oversize(
        passes.optimize(graph, half=False), Limit(2 << 20, 2**31 - 1, {}), [device], WeightShards()
    )
    heavy = {type(x.op) for x in grouped(found.sharded.graph, device)[0].values}
    assert ops.Attention in heavy and ops.Matmul not in heavy


@pytest.mark.slow
def test_training_under_torch_compile():
    model, x = nn.Linear(8, 8), torch.randn(600, 8)
    torch.compiler.reset()
    with torch.enable_grad():
        got, want = (
            torch.autograd.grad(f(x).square().mean(), [*model.parameters()])
            for f in (torch.compile(model, backend="pumice"), model)
        )
    assert_same(got, want)


@pytest.mark.slow
def test_a_language_model_with_a_large_vocabulary(monkeypatch):
    model, ids = small("gpt2"), prompt(5)
    model.resize_token_embeddings(1100, mean_resizing=False)
    limit_buffers(monkeypatch, 128 << 10)
    with pumice.CausalLM(model, 16) as ours:
        got = ours.generate(ids, max_new_tokens=4)
        entries = ours._executable.entry_points.values()
        assert max(largest_buffer(entry, {"s0": 16}) for entry in entries) <= 128 << 10
        held = ours._executable.budgets[0]._weight_bytes()
    assert torch.equal(got, model.generate(ids, max_new_tokens=4, do_sample=False))
    assert held < 1.1 * sum(x.nbytes for x in model.parameters())  # all the steps share the shards


def decoder(channels, **settings):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    blocks = {name: kinds * len(channels) for name, kinds in blocks.items()}
    return AutoencoderKL(block_out_channels=channels, **blocks, **settings).decoder.eval()


@pytest.mark.slow
def test_a_vae_decoder():
    program = check_sharded(decoder([8, 8], norm_num_groups=2, layers_per_block=0), torch.randn(1, 4, 12, 12))
    assert kernels(program).count("conv") > 12


@pytest.mark.slow
def test_stable_diffusions_decoder_at_2048_pixels_needs_no_buffer_above_1_gib():
    graph, _ = capture(decoder([128, 256, 512, 512], layers_per_block=2), (torch.randn(1, 4, 256, 256),), {})
    graph, limit = passes.optimize(graph, half=False), Limit(1 << 30, 2**31 - 1, {})
    assert max(x.type.nbytes for x in graph.values) == 4 << 30
    found = oversize.sharded_if_oversize(graph, limit, [TYPICAL_GPU], WeightShards())
    assert max(x.type.nbytes for x in grouped(found.sharded.graph, TYPICAL_GPU)[1]) <= 1 << 30
