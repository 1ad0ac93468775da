"""Runs steps on GPUs in helper processes, which can be killed. It knows no verdict."""
