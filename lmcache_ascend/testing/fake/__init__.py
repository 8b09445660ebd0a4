"""The fake NPU: a torch device called "npu" whose memory is the host's. Start at `install`."""

# Loading torch loads torch_npu, which imports every module here. Let that finish first, so that
# whichever module was asked for is not found half made.
import torch  # noqa: F401
