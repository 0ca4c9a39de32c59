"""Trains a small convolutional network on scikit-learn's digits, wholly on the GPU.

pip install ".[torch]" scikit-learn
python examples/train_digits.py
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import pumice.eager  # noqa: F401 (adds the device "vk")

BATCH, HELD_OUT = 64, 389


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device="vk")
    labels = torch.tensor(digits.target, device="vk")
    features = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(256, 10)).to("vk")
    fast, optimizer = torch.compile(model, backend="pumice"), torch.optim.AdamW(model.parameters(), lr=5e-3)
    for epoch in range(1, epochs + 1):
        model.train()
        for batch in (HELD_OUT + torch.randperm(len(images) - HELD_OUT)).to("vk").split(BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(fast(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            right = model.eval()(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
        print(
            f"Epoch {epoch}: loss {loss.item():.3f}, {right.float().mean().item():.1%} right on unseen digits"
        )


if __name__ == "__main__":
    main()
