"""The cost model of docs/choosing.md, which `scaling.py` sets beside its measurements."""

import dataclasses
import math

MESSAGE, LARGEST_BUCKET = 512 << 10, 16 << 20
LATENCY = 0.6e-3  # Seconds for one message between CPU workers.
COPYING = 400e6  # Bytes a second that one core sends, while it receives as many.


@dataclasses.dataclass
class Work:
    """A worker's seconds for a step alone, its weights' bytes, and its BatchNorm layers."""

    compute: float
    bytes: int
    batch_norms: int

    def step(self, workers, bandwidth):
        """Seconds, on links of that many bytes a second."""
        exchange = 2 * (workers - 1) * LATENCY
        sent = 2 * (workers - 1) / workers * self.bytes
        buckets = math.ceil(self.bytes / min(MESSAGE * workers, LARGEST_BUCKET))
        sending = buckets * exchange + sent / bandwidth
        overlapped = max(self.compute + sent / COPYING, self.compute * 2 / 3 + sending)
        return overlapped + 2 * self.batch_norms * exchange
