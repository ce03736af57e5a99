"""Memory that processes share. A block is a descriptor and a size, on the host or on a GPU."""
