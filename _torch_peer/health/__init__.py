"""Judges whether a node is healthy, for `torch-peer check`."""
