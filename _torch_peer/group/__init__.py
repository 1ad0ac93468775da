"""Gives all ranks of a process group one answer about their links."""
