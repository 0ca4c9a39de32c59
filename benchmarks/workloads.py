"""The benchmark workloads: public architectures at their published sizes, with seeded random weights.

They need no download, so they run on an offline GPU machine. Each model takes and returns plain tensors.

    model, inputs = build("bert-base-b1")
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

Workload = tuple[nn.Module, tuple[Tensor, ...]]
_IMAGENET: dict[str, Any] = {"num_labels": 1000}
_LLAMA_1B: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_WIDER = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
LLAMAS = {"1B": _LLAMA_1B, "8B": _LLAMA_1B | _WIDER}
"""The shapes of Llama 3.2 1B and Llama 3.1 8B."""


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.model(x)[0]
        return output


class NextTokenLogits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.model(ids, use_cache=False, logits_to_keep=1)[0]
        return logits


def _convnet(model: nn.Module, batch: int) -> Workload:
    # Fresh batch-norm statistics would let activations vanish or overflow float16, so calibrate them.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.constant_(layer.weight, 0.3)
            nn.init.constant_(layer.bias, 0.3)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return FirstOutput(model), (torch.randn(batch, 3, 224, 224),)


def _resnet50(batch: int) -> Workload:
    return _convnet(hf.ResNetForImageClassification(hf.ResNetConfig(**_IMAGENET)), batch)


def _mobilenet_v2(batch: int) -> Workload:
    config = hf.MobileNetV2Config(**_IMAGENET, tf_padding=False)
    return _convnet(hf.MobileNetV2ForImageClassification(config), batch)


def _vit_base(batch: int) -> Workload:
    model = hf.ViTForImageClassification(hf.ViTConfig(**_IMAGENET))
    return FirstOutput(model), (torch.randn(batch, 3, 224, 224),)


def _bert_base(batch: int) -> Workload:
    return FirstOutput(hf.BertModel(hf.BertConfig())), (torch.randint(30522, (batch, 128)),)


def _gpt2_prefill() -> Workload:
    return NextTokenLogits(hf.GPT2LMHeadModel(hf.GPT2Config())), (torch.randint(50257, (1, 512)),)


def _whisper_tiny_encoder() -> Workload:
    return FirstOutput(hf.WhisperModel(hf.WhisperConfig()).encoder), (torch.randn(1, 80, 3000),)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "resnet50-b1": lambda: _resnet50(1),
    "resnet50-b32": lambda: _resnet50(32),
    "mobilenetv2-b1": lambda: _mobilenet_v2(1),
    "vit-base-b1": lambda: _vit_base(1),
    "vit-base-b32": lambda: _vit_base(32),
    "bert-base-b1": lambda: _bert_base(1),
    "bert-base-b32": lambda: _bert_base(32),
    "gpt2-prefill-512": _gpt2_prefill,
    "whisper-tiny-encoder": _whisper_tiny_encoder,
}


def build(name: str) -> Workload:
    """The named model in eval mode, in float32 on the CPU, and one input for it."""
    torch.manual_seed(0)
    model, inputs = WORKLOADS[name]()
    return model.eval(), inputs


def llama(size: str, device: str = "cpu") -> Any:
    """For generation. A GPU draws its weights much sooner."""
    torch.manual_seed(0)
    with torch.device(device):
        return hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMAS[size])).eval()
