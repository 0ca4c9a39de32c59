"""conda-forge's llama.cpp, which quantises GGUF files and says what their logits are."""

from functools import cache
from pathlib import Path

import conda_forge
import filelock
from peers.with_llama_cpp import Peer

_PREFIX = Path(__file__).parents[2] / ".cache" / "llama.cpp"


@cache
def programs():
    _PREFIX.parent.mkdir(exist_ok=True)
    with filelock.FileLock(_PREFIX.with_name("llama.cpp.lock")):
        if not (stamp := _PREFIX / ".installed").exists():
            assert conda_forge.create(_PREFIX, ["llama.cpp=*=cpu*"]), "micromamba must install llama.cpp"
            stamp.touch()
    return _PREFIX / "bin"


def quantize(source, target, name, *options):
    Peer(programs()).quantize(source, target, name, *options)


def logits(path, text):
    """The text's tokens as `[1, tokens]`, and the logits after each, with attention in float32."""
    exact = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    return Peer(programs()).logits(path, text, "-c", 64, "-t", 1, *exact)
