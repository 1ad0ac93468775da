"""Intel: Level Zero."""
