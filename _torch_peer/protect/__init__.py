"""Keeps a job's collective library, such as NCCL, off faulty pairs."""
