"""Memory that can be shared by descriptor, on a GPU or the host. Runs in GMS and in engines."""
