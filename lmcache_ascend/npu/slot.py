"""A side stream with the buffers that only it uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

Event: TypeAlias = Any  # torch.npu.Event, which exists only once torch_npu is loaded


class Slot:
    """The stream runs in order, so a batch may reuse the device buffer without waiting."""

    def __init__(self, device: torch.device, buffer_bytes: int) -> None:
        self.stream = torch.npu.Stream(device)
        self.buffer = torch.empty(buffer_bytes, dtype=torch.uint8, device=device)
        self.buffer_address: int = self.buffer.data_ptr()
        self._bounce = torch.empty(buffer_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.bounce_address: int = self._bounce.data_ptr()
        self.is_bouncing = False
        self._handle: int | None = None

    @property
    def handle(self) -> int:
        """The stream for raw ACL calls.

        torch_npu submits its work later, from a queue, which a raw call would overtake. Reading
        `npu_stream` waits for that queue to empty, so it is read again after each use of torch.
        """
        if self._handle is None:
            self._handle = self.stream.npu_stream
        return self._handle

    def wait_for(self, event: Event) -> None:
        self._handle = None
        self.stream.wait_event(event)

    @contextmanager
    def torch_operators(self) -> Iterator[None]:
        self._handle = None
        with torch.inference_mode(), torch.npu.stream(self.stream):
            yield
        # An error in submitting them surfaces here, and not in some other transfer's call.
        self._handle = self.stream.npu_stream
