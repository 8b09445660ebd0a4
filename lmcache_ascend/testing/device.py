"""A test's handle on the NPU: the device itself and, on the fake, its switches and counters."""

from types import ModuleType

from lmcache_ascend.testing import emulator, simulation


class Npu:
    """The calling thread's current device. It can be made in an engine's worker too."""

    def __init__(self) -> None:
        import torch
        import torch_npu  # noqa: F401

        self.is_fake = simulation.is_simulated()
        self.device = torch.device("npu", torch.npu.current_device())
        torch.npu.set_device(self.device)

    def set(self, **switches: int) -> None:
        """Sets fault switches, such as `refuse_register=1` or `chip=3`."""
        self._runtime().set(**switches)

    def counters(self) -> dict[str, int]:
        """What has been submitted since the last reset, and how many bytes it moves."""
        runtime, streams = self._runtime(), self._streams()
        streams.flush()
        return {**runtime.counters(), "operators": streams.counters["operators"]}

    def reset_counters(self) -> None:
        runtime, streams = self._runtime(), self._streams()
        streams.flush()
        runtime.reset_counters()
        streams.counters.clear()

    def reset(self) -> None:
        """Finishes queued work, and puts the fake's switches and counters back."""
        import torch

        if self.is_fake:
            self._runtime().reset()  # comes first, or a fault switch could block the queued work
            self._streams().reset()
            self.reset_counters()
        else:
            torch.npu.synchronize()
        torch.npu.set_device(self.device)

    def _runtime(self) -> emulator.Emulator:
        if not self.is_fake:
            raise RuntimeError(
                "only the fake NPU has switches and counters: mark the test fake_npu"
            )
        return emulator.load()

    def _streams(self) -> ModuleType:
        from lmcache_ascend.testing.fake import streams

        return streams
