"""NVIDIA: the CUDA driver, and NVML for the wiring."""
