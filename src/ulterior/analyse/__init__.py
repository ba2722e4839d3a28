"""From weights to answers: checks, comparisons and what-ifs, for any fit of steps or of trips."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
