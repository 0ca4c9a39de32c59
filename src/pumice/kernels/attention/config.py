"""Flash attention's block sizes, and the shared memory that they take."""

import math
from dataclasses import dataclass

from pumice.kernels.matmul.config import pitch
from pumice.spirv import MatrixShape


@dataclass(frozen=True)
class AttentionConfig:
    matrix: MatrixShape
    subgroups: int
    keys: int
    """Keys in a block."""

    def padded(self, width: int) -> int:
        step = math.lcm(self.matrix.n, self.matrix.k)
        return -(-width // step) * step

    @property
    def scratch_vec4s(self) -> int:
        """A subgroup's own shared memory. It holds scores, then probabilities and the rescaling factors."""
        return self.matrix.m * max(pitch(self.keys // 4), pitch(self.keys // 8) + pitch(self.matrix.n // 4))

    def tile_vec4s(self, lines: int, width: int) -> int:
        """Shared memory for a tile of keys or values, whether it is transposed or not."""
        return max(lines * pitch(self.padded(width) // 8), self.padded(width) * pitch(lines // 8))

    def shared_vec4s(self, key_width: int, value_width: int) -> int:
        blocks = self.tile_vec4s(self.keys, key_width) + self.tile_vec4s(self.keys, value_width)
        queries = self.tile_vec4s(self.subgroups * self.matrix.m, key_width)
        return max(blocks, queries) + self.subgroups * self.scratch_vec4s
