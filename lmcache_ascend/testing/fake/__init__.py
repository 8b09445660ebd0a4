"""The fake NPU: a torch device called "npu" whose memory is the host's. Start at `install`."""

# Importing torch loads torch_npu, which imports every module of this package. torch must therefore
# come first, or torch_npu would find the module that the caller asked for half initialised.
import torch  # noqa: F401
