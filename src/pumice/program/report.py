"""What compiling made of a model."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Report:
    """Figures that depend on shapes are for the example inputs, passed from the host."""

    device: str
    cpu_ops: list[str]
    """The names of operators that run in PyTorch on the CPU."""
    partitions: int
    """The parts that run in turn, on the GPU and on the CPU."""
    dispatches: int
    """Kernel launches in one call, staging included."""
    copies: int
    """Copy nodes left, staging aside. One that shares its source's memory is not dispatched."""
    weight_bytes: int
    activation_bytes: int

    def __str__(self) -> str:
        rows = {
            "Device": self.device,
            "Operators on the CPU": ", ".join(self.cpu_ops) or "none",
            "Partitions": self.partitions,
            "Dispatches": self.dispatches,
            "Copies": self.copies,
            "Weights": readable_bytes(self.weight_bytes),
            "Activations": readable_bytes(self.activation_bytes),
        }
        width = max(map(len, rows))
        return "\n".join(f"{name:{width}}  {value}" for name, value in rows.items())


def readable_bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
