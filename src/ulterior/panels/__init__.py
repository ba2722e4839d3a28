"""Dynamic and one-shot discrete choice, from one raw panel and a short model file."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
