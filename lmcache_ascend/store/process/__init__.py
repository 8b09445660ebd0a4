"""The store as a Linux process: its socket loop, its shared pool and the host's memory."""
