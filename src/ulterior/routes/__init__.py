"""Route choice: exact MaxEnt IRL on a network, with a destination for every trip."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
