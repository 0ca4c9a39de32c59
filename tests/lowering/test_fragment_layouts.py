"""Probing how cooperative matrices are laid out, and the kernels that depend on it."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import pytest
import torch
import torch.nn.functional as F
from support import other_layouts
from support.candidates import each_candidate
from support.oracle import check, kernels, whole_numbers

import pumice
from pumice.errors import DeviceError
from pumice.ir import DType
from pumice.kernels import registry
from pumice.kernels.attention import register_config
from pumice.kernels.attention.flash import FlashAttention
from pumice.kernels.attention.in_registers import FlashInRegisters
from pumice.kernels.attention.register_config import register_configs
from pumice.kernels.fragments import shapes_of
from pumice.kernels.matmul import heuristics
from pumice.kernels.matmul.direct import DirectGemm
from pumice.kernels.matmul.from_registers import RegisterEpilogue
from pumice.lowering import codegen, probing
from pumice.spirv import Capabilities, FragmentLayout, FragmentLayouts, Matrices, MatrixShape


@pytest.fixture
def chosen(monkeypatch):
    """The first candidate for each attention that is lowered."""
    seen = []

    def noting(problem, device):
        ranked = registry.candidates(problem, device)
        seen.extend(x for x in ranked[:1] if "Attention" in type(problem.op).__name__)
        return ranked

    monkeypatch.setattr(codegen, "candidates", noting)
    return seen


def halves(queries=40, keys=70, width=16, value_width=None):
    shapes = (2, queries, width), (1, keys, width), (1, keys, value_width or width)
    return [torch.randn(2, *shape).half() for shape in shapes]


def masked(q, k, v, visible):
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    ("vendor", "transposed"),
    [(other_layouts.like_nvidia, False), (other_layouts.like_rdna3, True), (other_layouts.like_rdna4, True)],
)
@pytest.mark.slow
def test_other_vendors_layouts_are_found_and_used(monkeypatch, device, chosen, vendor, transposed):
    layouts = other_layouts.pretend(monkeypatch, device, vendor)
    check(masked, *halves(width=12, value_width=6), torch.rand(40, 70) > 0.4)
    assert {(x.config.layouts, x.config.transposed) for x in chosen} == {(layouts, transposed)}


@pytest.mark.parametrize("kind", [FlashInRegisters, FlashAttention])
@pytest.mark.slow
def test_every_config(monkeypatch, restrict, kind):
    check(causal, *(given := halves(140, 150, 24, 40)))  # the layouts are probed before the choice is steered
    restrict(software=False)
    for _ in each_candidate(monkeypatch, kind, slice(None, None, 4)):
        assert kernels(check(causal, *given)) == ["attention"]


@pytest.mark.slow
def test_values_too_wide_for_the_registers_are_cut_into_parts(monkeypatch, restrict, chosen):
    monkeypatch.setattr(register_config, "_SHAPES", [(4, 1, 1)])
    monkeypatch.setattr(register_config, "_OTHER_REGISTERS", 175)
    restrict(software=False)
    check(causal, *halves(20, 20, 8, 120))
    assert chosen[-1].config.width < 120


@pytest.mark.parametrize("scale", [0.25, -0.25, 0.0, 1e-30, 1e6])
@pytest.mark.slow
def test_any_scale_and_huge_scores(scale):
    q, k, v = halves(12, 20, 8)
    q[0], k[0] = q[0].sign() * 32768, (k[0] * 4).round() * 2048  # their dot products are exact

    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, scale=scale, enable_gqa=True)

    expected = attend(q.double(), k.double(), v.double()).half()
    torch.testing.assert_close(pumice.compile(attend, (q, k, v))(q, k, v), expected, rtol=0, atol=4e-3)


@pytest.mark.parametrize("fault", ["wrong", "not linear", "does not build"])
@pytest.mark.slow
def test_layouts_that_cannot_be_trusted_leave_the_kernel_with_shared_memory(
    monkeypatch, device, chosen, fault
):
    make, components, build = Matrices._make, Matrices.components, device.pipelines.get

    def refusing(kernel):
        if kernel.name == "layouts":
            raise DeviceError("Vulkan could not build the kernel layouts")
        return build(kernel)

    monkeypatch.setattr(probing, "_found", WeakKeyDictionary())
    if fault == "wrong":
        monkeypatch.setattr(Matrices, "_make", lambda self, type, given: make(self, type, given[::-1]))
    elif fault == "not linear":
        monkeypatch.setattr(
            Matrices, "components", lambda self, x, at: components(self, x, [n ^ n >> 1 for n in at])
        )
    else:
        monkeypatch.setattr(device.pipelines, "get", refusing)
    check(causal, *halves())
    assert isinstance(chosen[-1].algorithm, FlashAttention)


@pytest.mark.slow
def test_the_layouts_are_probed_once_and_only_for_attention(monkeypatch, chosen, tmp_path):
    calls, probe = [], probing.probed_layouts
    monkeypatch.setenv("PUMICE_CACHE", str(tmp_path))
    monkeypatch.setattr(probing, "probed_layouts", lambda *given: calls.append(None) or probe(*given))
    monkeypatch.setattr(probing, "_found", WeakKeyDictionary())
    check(lambda q, k, _: q @ k.mT, *halves(), atol=2e-2)
    assert not calls
    for keys in 70, 30:
        monkeypatch.setattr(probing, "_found", WeakKeyDictionary())  # as in another process
        check(causal, *halves(keys=keys))
        assert len(calls) == 1 and isinstance(chosen[-1].algorithm, FlashInRegisters)


def test_a_table_that_repeats_or_misses_elements_is_no_layout():
    table = FragmentLayout.dense((4, 4), 4).table
    assert FragmentLayout.of(table, (4, 4)) == FragmentLayout.dense((4, 4), 4)
    assert FragmentLayout.of([lane * 2 for lane in table], (4, 4)) is None
    assert FragmentLayout.of([lane[:2] for lane in table], (4, 4)) is None
    assert FragmentLayout.of([*table[:3], table[3][::-1]], (4, 4)) is None
    assert FragmentLayout.of([[]] * 4, (4, 4)) is None


@pytest.mark.parametrize(
    ("vendor", "most"), [(other_layouts.like_nvidia, 512), (other_layouts.like_rdna3, 256)]
)
def test_usual_heads_fit_a_gpus_registers(vendor, most):
    """RDNA 3 holds each query twice."""
    matrix = MatrixShape(16, 16, 16)
    offers = Capabilities(32, (matrix,), 1024, shared_bytes=48 << 10, many_registers=True)
    offers = replace(offers, fragment_layouts=((matrix, FragmentLayouts(*vendor(5, shapes_of(matrix)))),))
    widths = [40, 64, 72, 80, 128, 160, 256, 512]
    assert [x for x in widths if any(register_configs(DType.FLOAT16, [x], x, offers))] == [
        x for x in widths if x <= most
    ]


@pytest.mark.parametrize("vendor", [None, other_layouts.like_nvidia, other_layouts.like_rdna3])
@pytest.mark.slow
def test_a_matmul_straight_from_and_to_memory(monkeypatch, device, vendor):
    if vendor:
        other_layouts.pretend(monkeypatch, device, vendor)
    check(causal, *halves())  # the layouts are probed before the choice is steered
    for m, n, k in [(40, 72, 200), (35, 37, 8)][: 1 if vendor else 2]:
        a, b, c = (whole_numbers(*shape, dtype=torch.float16) for shape in [(2, m, k), (n, k), (n,)])
        for _ in each_candidate(monkeypatch, DirectGemm):
            check(lambda *given: F.linear(*given).relu(), a, b, c, rtol=0, atol=0, tune=True)


@pytest.mark.parametrize("vendor", [other_layouts.like_nvidia, other_layouts.like_rdna3])
@pytest.mark.slow
def test_results_leave_from_registers(monkeypatch, device, restrict, vendor):
    other_layouts.pretend(monkeypatch, device, vendor)
    restrict(software=False, cores=1)
    stored, store, configs = [], RegisterEpilogue.store, heuristics.configs
    monkeypatch.setattr(RegisterEpilogue, "store", lambda *given: stored.append(None) or store(*given))
    check(causal, *halves())  # the layouts are probed before the choice is steered

    def only(along_n, prefetch):
        def steered(gemm, offers):
            last = configs(gemm, offers)[-1]
            sizes = {"block_n": 2 * along_n * last.fragment.n, "block_k": 2 * last.fragment.k}
            return [replace(last, **sizes, prefetch=prefetch, overlapped=True)]

        monkeypatch.setattr(heuristics, "configs", steered)

    for along_n, prefetch, (m, n, k) in [(2, 1, (40, 72, 200)), (3, 2, (35, 37, 104)), (4, 2, (9, 68, 64))]:
        only(along_n, prefetch)
        a, b, c = (whole_numbers(*shape, dtype=torch.float16) for shape in [(2, m, k), (n, k), (2, m, n)])
        check(lambda a, b, c: F.linear(a, b).relu() + c, a, b, c, rtol=0, atol=0)
    x, weight = (whole_numbers(*shape, dtype=torch.float16) for shape in [(2, 8, 6, 5), (24, 8, 3, 3)])
    check(lambda x: F.conv2d(x, weight, padding=1).movedim(1, -1), x, rtol=0, atol=0)
    assert len(stored) == 4
