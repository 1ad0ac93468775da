"""The simulator's Python side: it starts programs on stand-ins for the vendors' libraries."""
