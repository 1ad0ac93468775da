"""Describes a machine, from its drivers or from a machine file. It tests no pair."""
