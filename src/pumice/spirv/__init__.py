"""The kernel language: typed Python that traces into SPIR-V."""

from pumice.spirv.binary import PARAMETER_BYTES, PUSH_BYTES, Binary, Fault, Parameter, Source
from pumice.spirv.capabilities import Capabilities, MatrixShape, Slowness
from pumice.spirv.collective import all_reduce, any_lane, exclusive_scan, shuffle_xor
from pumice.spirv.cooperative import Matrices
from pumice.spirv.formats import Format, add_dot_product, pack, rounded, unpack
from pumice.spirv.fragment_layout import FragmentLayout, FragmentLayouts, Position
from pumice.spirv.function import Variable
from pumice.spirv.kernel import Kernel
from pumice.spirv.memory import Buffer, Shared
from pumice.spirv.opcodes import Glsl, Opcode
from pumice.spirv.types import BOOL, F16, F32, F64, I32, I64, U32, VEC4, Type
from pumice.spirv.value import Handle, Register, composite

__all__ = [
    "BOOL",
    "F16",
    "F32",
    "F64",
    "I32",
    "I64",
    "PARAMETER_BYTES",
    "PUSH_BYTES",
    "U32",
    "VEC4",
    "Binary",
    "Buffer",
    "Capabilities",
    "Fault",
    "Format",
    "FragmentLayout",
    "FragmentLayouts",
    "Glsl",
    "Handle",
    "Kernel",
    "Matrices",
    "MatrixShape",
    "Opcode",
    "Parameter",
    "Position",
    "Register",
    "Shared",
    "Slowness",
    "Source",
    "Type",
    "Variable",
    "add_dot_product",
    "all_reduce",
    "any_lane",
    "composite",
    "exclusive_scan",
    "pack",
    "rounded",
    "shuffle_xor",
    "unpack",
]  # fmt: skip
