"""Picks the best set of GPUs that all reach each other."""
