"""Shows a long compile's progress, on a terminal only."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pumice.runtime.compute_graph import Progress

QUIET_SECONDS = 1.0


@contextmanager
def show_progress() -> Iterator[Progress]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _stage, _done, _total: None
        return
    from rich import console, progress

    display = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("Pumice: {task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    stages: dict[str, progress.TaskID] = {}

    def advance(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            for earlier in stages.values():
                display.update(earlier, visible=False)
            stages[stage] = display.add_task(stage, total=total or None)
        display.update(stages[stage], completed=done)

    timer = threading.Timer(QUIET_SECONDS, display.start)
    timer.start()
    try:
        yield advance
    finally:
        timer.cancel()
        timer.join()
        display.stop()
