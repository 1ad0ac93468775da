"""Keeps torch's own copies and collectives off faulty pairs, while torch is patched."""
