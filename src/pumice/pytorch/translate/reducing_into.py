"""Some reductions compute in the type of their `out=`. Functionalization would convert only the result."""

from collections.abc import Callable
from typing import Any

REDUCES_IN_TYPE_OF_OUT = ("sum", "nansum", "prod", "mean", "nanmean", "var", "std")


def in_type_of_out(function: Any) -> Callable[..., Any]:
    def reduce(input: Any, *args: Any, out: Any, **kwargs: Any) -> Any:
        converts = not input.is_complex() and kwargs.get("dtype") is None
        return function(input.to(out.dtype) if converts else input, *args, out=out, **kwargs)

    return reduce
