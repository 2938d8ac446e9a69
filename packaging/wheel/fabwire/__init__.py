"""The fabwire command and its NCCL plugin. There is no Python API."""
