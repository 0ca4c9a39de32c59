"""The result of `pumice.verify`. Pickles name the class, so it must stay in this module."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Verification:
    """True if the results match. It prints as an explanation."""

    matches: bool
    error: float
    """The worst result's, by relative norm. Infinite where shapes, integers, infinities or NaN differ."""
    tolerance: float
    operator: str | None = None
    """The first that goes wrong. None if none does."""
    module: str | None = None
    line: str | None = None
    overflow: bool = False
    """Whether what goes wrong is a number too large for float16."""
    cause: str = ""

    def __bool__(self) -> bool:
        return self.matches

    def __str__(self) -> str:
        figures = f"error {self.error:.1e}, tolerance {self.tolerance:.0e}"
        lines = [f"The results {'match' if self.matches else 'differ from'} eager PyTorch's ({figures})."]
        if self.operator:
            place = f" in {self.module}" if self.module else ""
            lines.append(f"The first operator to go wrong is {self.operator}{place}: {self.cause}.")
        elif self.cause:
            lines.append(f"No operator goes wrong: {self.cause}.")
        return "\n".join([*lines, f"  at {self.line}"] if self.line else lines)
