"""Planning: values, policies and occupancies of a known MDP. Start with `equations`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
