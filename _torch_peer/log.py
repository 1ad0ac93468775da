"""The one logger. What helps to explain a result is logged at DEBUG."""

import logging

logger = logging.getLogger("torch_peer")
