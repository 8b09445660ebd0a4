"""The messages between a host store and its clients, and their bytes on the socket."""
