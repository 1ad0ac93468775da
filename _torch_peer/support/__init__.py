"""Small tools that any part may use. None of them knows about GPUs' links or tests."""
