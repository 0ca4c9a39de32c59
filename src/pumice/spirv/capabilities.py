"""What a device offers, and how fast it is."""

from dataclasses import dataclass, field

from pumice.spirv.fragment_layout import FragmentLayouts


@dataclass(frozen=True)
class MatrixShape:
    """A cooperative multiply of float16 `[m, k]` and `[k, n]` into a float32 accumulator, by one subgroup."""

    m: int
    n: int
    k: int
    bfloat16: bool = False
    """The operands are of that type instead."""


@dataclass(frozen=True)
class Slowness:
    """How many times longer a core takes than on the H200, where the cost model was fitted."""

    arithmetic: float = 1
    memory: float = 1
    dispatch: float = 1
    is_measured: bool = False


@dataclass(frozen=True)
class Capabilities:
    """The defaults are the least that Vulkan 1.2 allows, on a driver without quirks."""

    subgroup_size: int | None = None
    """The fixed size of a full subgroup that can shuffle; None where a kernel cannot rely on one."""
    matrix_shapes: tuple[MatrixShape, ...] = ()
    bfloat16_shapes: tuple[MatrixShape, ...] = field(default=(), kw_only=True)
    """They count only while there are `matrix_shapes` too."""
    fragment_layouts: tuple[tuple[MatrixShape, FragmentLayouts], ...] = field(default=(), kw_only=True)
    """They are probed for a graph that has attention."""
    max_threads: int = 128
    max_groups: int = 65535
    shared_bytes: int = 16384
    cores: int = 16
    """Multiprocessors: reported, measured or guessed. It steers the choice of tiles and nothing else."""
    slowness: Slowness = Slowness()
    many_registers: bool = False
    """A thread can hold 256 words without spilling, rather than 128. Vulkan does not say."""
    reports_spills: bool = False
    float16: bool = False
    half_dot_product: bool = False
    """One instruction adds the dot product of two pairs of float16 to a float32."""
    float64: bool = False
    int64: bool = False
    """Without it, kernels compute on pairs of words."""
    atomics64: bool = False
    atomic_float_add: bool = False
    storage8: bool = False
    storage16: bool = False
    preserves_specials: frozenset[int] = frozenset()
    """Float widths for which infinities, NaN and signed zeros can be kept."""
    rounds_half_to_even: bool = False
    rounded_like_half: frozenset[int] = frozenset()
    """Other float widths that must declare the same rounding as float16."""
    fuses_fma: bool = False
    """A float32 `Fma` is known to round only once."""
    exp_keeps_nan: bool = True
    exact_is_slow: bool = False
    """Each operation that may not be contracted costs a function call."""
    loop_iterations: int | None = None
    """The iterations that one thread may run in all its loops, on a driver that stops them after that."""
    loads_past_loop_end: bool = False
    """A loop's body may load once more, with the counter at its end."""
    imports_host_memory: bool = False
    copies_wait: bool = False
    """A copy command runs only while no kernel of its queue does, even with no barrier between them."""
    watchdog_seconds: float = 2
    """After which the system may reset a GPU that stays on one submit."""
    software: bool = False
    """The device is a CPU: it rounds division correctly, and takes long to compile unrolled code."""
    check_bounds: bool = False
    """Kernels check every access to a buffer, at some cost in speed."""
    deterministic: bool = False
    """No result may depend on the order in which threads run, or on anything that was timed."""

    def reduction_threads(self, wanted: int) -> int:
        """At most `wanted`, and a power of two, as threads that combine their values must be."""
        return 1 << min(wanted, self.max_threads).bit_length() - 1

    @property
    def longest_loop(self) -> int | None:
        """The iterations that one loop should keep to, so that enough are left for the kernel's others."""
        return None if self.loop_iterations is None else (self.loop_iterations + 1) // 8
