"""torchvision's operators, against their definitions. The development build of PyTorch has no torchvision."""

import importlib.util
import math

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, check

pytestmark = pytest.mark.slow


def nms(boxes, scores, threshold):
    kept = []
    for at in scores.sort(descending=True, stable=True).indices.tolist():
        others = boxes[kept]
        common = (
            (others[:, 2:].minimum(boxes[at, 2:]) - others[:, :2].maximum(boxes[at, :2])).clamp_min(0).prod(1)
        )
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        kept += [] if (common / (areas[kept] + areas[at] - common) > threshold).any() else [at]
    return torch.tensor(kept, dtype=torch.int64)


def roi_align(x, rois, scale, height, width, ratio, aligned):
    def pooled(image, *box):
        axes = []
        for start, end, bins, length in (*box[1::2], height, x.shape[2]), (*box[::2], width, x.shape[3]):
            size = max((end - start) * scale, 0 if aligned else 1) / bins
            count = ratio if ratio > 0 else math.ceil(size)
            axes.append(
                (start * scale - 0.5 * aligned + (torch.arange(bins * count) + 0.5) * size / count, length)
            )
        (down, rows), (across, columns) = axes
        grid = (
            torch.stack(torch.meshgrid(across / (columns - 1), down / (rows - 1), indexing="xy"), -1) * 2 - 1
        )
        samples = F.grid_sample(x[None, int(image)], grid[None], padding_mode="border", align_corners=True)
        counts = ((down >= -1) & (down <= rows))[:, None] & (across >= -1) & (across <= columns)
        return F.adaptive_avg_pool2d(samples * counts, (height, width))

    return torch.cat([pooled(*roi) for roi in rois.tolist()])


@pytest.fixture(scope="module")
def vision():
    if importlib.util.find_spec("torchvision"):
        importlib.import_module("torchvision")
        yield torch.ops.torchvision
        return
    library = torch.library.Library("torchvision", "DEF")
    library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    settings = "Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
    shape = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
    library.define(f"roi_align(Tensor input, {settings}, int sampling_ratio, bool aligned) -> Tensor")
    library.define(
        f"_roi_align_backward(Tensor grad, {settings}, {shape}, int sampling_ratio, bool aligned) -> Tensor"
    )
    library.impl("nms", nms, "CPU")
    library.impl("roi_align", roi_align, "CPU")
    for name, fake in {
        "nms": lambda x, *_: x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64),
        "roi_align": lambda x, rois, _, *size: x.new_empty(rois.shape[0], x.shape[1], *size[:2]),
    }.items():
        torch.library.register_fake(f"torchvision::{name}", fake, lib=library)
    yield torch.ops.torchvision
    library._destroy()


def boxes(count):
    corners = torch.rand(count, 2) * 30 - 4
    return torch.cat([corners, corners + torch.rand(count, 2) * 14 + 1], 1)


def test_suppression_along_a_chain_and_in_a_crowd(vision):
    chain = torch.tensor([0.0, 0, 10, 1]) + torch.arange(9)[:, None] * torch.tensor([3, 0, 3, 0])
    for given in (
        (chain, -torch.arange(9.0)),
        (boxes(200), torch.rand(200).round(decimals=1)),
        (boxes(0), torch.ones(0)),
    ):
        assert_same(vision.nms(*(x.to("vk") for x in given), 0.3).cpu(), nms(*given, 0.3))


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
def test_regions_within_the_image_and_beyond(vision, ratio, aligned):
    x, rois = (
        torch.randn(2, 3, 12, 14, requires_grad=True),
        torch.cat([torch.randint(2, (7, 1)), boxes(7)], 1),
    )
    with torch.enable_grad():
        expected = roi_align(x, rois, 0.5, 2, 3, ratio, aligned)
    expected.backward(seed := torch.randn_like(expected))
    found = vision.roi_align(x.to("vk"), rois.to("vk"), 0.5, 2, 3, ratio, aligned)
    gradient = vision._roi_align_backward(seed.to("vk"), rois.to("vk"), 0.5, 2, 3, *x.shape, ratio, aligned)
    assert_same([found.cpu(), gradient.cpu()], [expected, x.grad])


def test_a_detectors_head_compiles(vision):
    def model(x, proposals, scores):
        return vision.roi_align(
            x, F.pad(proposals[vision.nms(proposals, scores, 0.4)], (1, 0)), 0.5, 2, 2, -1, True
        )

    check(model, torch.randn(1, 3, 12, 14), boxes(30), torch.rand(30))


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_counts_the_samples_of_regions_on_the_gpu(vision, dynamic):
    compiled = torch.compile(
        lambda x, rois: vision.roi_align(x, rois, 0.5, 2, 2, -1, True) * 2, backend="pumice", dynamic=dynamic
    )
    for scale in 1, 3:
        x, rois = torch.randn(1, 3, 12, 14), F.pad(boxes(5) * scale, (1, 0))
        assert_same(compiled(x, rois), roi_align(x, rois, 0.5, 2, 2, -1, True) * 2)


def test_a_reflected_grid_just_short_of_a_pixel_has_the_slope_before_it():
    x = torch.arange(13.0).square().expand(1, 1, 2, 2, 13)
    grid = torch.tensor([-0.76923084, 0, 0]).view(1, 1, 1, 1, 3).to("vk").requires_grad_()
    with torch.enable_grad():
        F.grid_sample(x.to("vk"), grid, padding_mode="reflection", align_corners=False).backward()
    assert grid.grad.cpu().flatten()[0] == pytest.approx(6.5)
