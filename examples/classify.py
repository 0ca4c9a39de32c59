"""Classify a photograph with ResNet-50 through Vulkan.

Usage: python examples/classify.py [IMAGE]   (by default scikit-image's cat, CC0 by Stefan van der Walt)
"""

import statistics
import sys
import time

import numpy as np
import skimage.data
import torch
import transformers
from PIL import Image, ImageOps

import pumice


def preprocess(image: Image.Image) -> torch.Tensor:
    """The usual ImageNet recipe: the central 224 of 256 pixels, normalised."""
    square = ImageOps.fit(image.convert("RGB"), (256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240))
    pixels = (np.asarray(square) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]


def main() -> None:
    pixels = preprocess(Image.open(sys.argv[1]) if sys.argv[1:] else Image.fromarray(skimage.data.chelsea()))
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()

    start = time.perf_counter()
    program = pumice.compile(model, (pixels,), precision="fp16", fallback=False)
    logits = program(pixels).logits
    setup = time.perf_counter() - start
    times = []
    for _ in range(5):
        start = time.perf_counter()
        program(pixels)
        times.append(time.perf_counter() - start)
    with torch.no_grad():
        expected = model(pixels).logits

    for probability, label in zip(*logits[0].softmax(0).topk(5), strict=True):
        print(f"{probability:6.1%}  {model.config.id2label[int(label)]}")
    print(f"\nDevice  {program.report.device}")
    print(f"Error   {(logits - expected).norm() / expected.norm():.1e} (fp16 against PyTorch's float32)")
    print(f"Time    {1000 * statistics.median(times):.2f} ms a call, after {setup:.1f} s for the first")


if __name__ == "__main__":
    main()
