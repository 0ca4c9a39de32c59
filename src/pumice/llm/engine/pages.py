"""Which pages of the KV cache are in use, and which prefix of a text each full page ends."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def digest_of(earlier: bytes, tokens: bytes) -> bytes:
    """Stands for a page's tokens and all before them. Nobody can make two texts share one."""
    return hashlib.sha256(earlier + tokens).digest()


class PagePool:
    """A page that nobody holds is free, but can be found by its digest until it is given out again."""

    def __init__(self, count: int) -> None:
        self.count, self._holders = count, [0] * count
        self._free = OrderedDict.fromkeys(range(count))
        """In the order of giving out: those without a digest, then the least recently used."""
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that the cache has."""
        found = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            found.append(self._by_digest[digest])
        return found

    def free_besides(self, pages: Iterable[int]) -> int:
        return self.free - sum(page in self._free for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._free.pop(page, None)

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._digests:
            del self._by_digest[self._digests.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a full page, which is never written again, to other texts."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[page] = page, digest

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a text's end is evicted before its beginning
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digests)
