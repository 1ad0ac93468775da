"""Asking the vendors' drivers, and Linux. It reports what they say, and judges nothing."""
