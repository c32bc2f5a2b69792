"""A cache of backbone features, keyed by image content. It holds no labels, so folds can share it."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

ENTRY_OVERHEAD_BYTES = 300  # in addition to the array data


class FeatureCache:
    """A thread-safe LRU cache of at most `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get_many(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        with self._lock:
            found = {key: self._entries[key] for key in keys if key in self._entries}
            for key in found:
                self._entries.move_to_end(key)
        return found

    def put_many(self, features: dict[bytes, np.ndarray]) -> None:
        with self._lock:
            for key, entry in features.items():
                if key not in self._entries:
                    self._entries[key] = entry.copy()  # a view would keep the whole batch in memory
                    self._size_bytes += entry.nbytes + ENTRY_OVERHEAD_BYTES
            while self._size_bytes > self.max_bytes:
                self._size_bytes -= self._entries.popitem(last=False)[1].nbytes + ENTRY_OVERHEAD_BYTES

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._size_bytes = 0


FEATURES = FeatureCache(2**28)
