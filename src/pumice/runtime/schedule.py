"""Dispatches in order, as the commands of as many submits as the watchdog asks for."""

from collections.abc import Sequence

from pumice.runtime.barriers import with_barriers
from pumice.runtime.watchdog import batches
from pumice.vulkan import CommandBuffer, Device, Dispatch


class Schedule:
    def __init__(self, work: Sequence[tuple[Dispatch, float]]) -> None:
        """Each dispatch comes with its `submits_for`."""
        self._count, self._batches = len(work), batches([(x.grid, cost) for x, cost in work])
        self.submits = [
            with_barriers(work[x.place][0]._replace(grid=x.grid, first_group=x.first_group) for x in batch)
            for batch in self._batches
        ]

    def measure(self, device: Device, before: Sequence[CommandBuffer], keep: object) -> list[float]:
        """Run it, and return each dispatch's seconds. A barrier's go to the dispatch that it waits for."""
        totals, place = [0.0] * self._count, 0
        for batch, commands in zip(self._batches, self.submits, strict=True):
            seconds, before = device.measure(commands, before, keep), []
            places = (part.place for part in batch)
            for command, taken in zip(commands, seconds, strict=True):
                place = next(places) if isinstance(command, Dispatch) else place
                totals[place] += taken
        return totals
