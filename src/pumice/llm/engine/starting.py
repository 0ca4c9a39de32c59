"""The largest engine that a model and its devices allow."""

from collections.abc import Sequence

from pumice.archive import Entry
from pumice.errors import OutOfMemoryError, UnsupportedError
from pumice.execution.executable import Executable
from pumice.execution.freeing import freeing_on_failure
from pumice.llm.engine.engine import Engine
from pumice.llm.engine.runner import Runner
from pumice.llm.engine.sizing import cache_size


def start_engine(
    executable: Executable, entry: Entry, trusted: bool, batch_sizes: Sequence[int], cache_tokens: int | None
) -> Engine:
    """It runs fewer sequences than the greatest batch size if memory is short.

    It runs one at a time if the step cannot be batched, as when part of it is on the CPU.
    """
    sequences = max(batch_sizes)
    while True:
        size = cache_size(executable, entry, sequences, cache_tokens)
        try:
            with freeing_on_failure():
                return Engine(Runner(executable, entry, trusted, size, batch_sizes))
        except (OutOfMemoryError, UnsupportedError) as error:
            if size.slots == 1:
                raise
            sequences = 1 if isinstance(error, UnsupportedError) else max(size.slots // 4, 1)
