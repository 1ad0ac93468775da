"""The kinds of trial that move real bytes between GPUs, and what runs them."""
