"""Bandits: live experiments, their simulation, and learning and evaluating from their logs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
