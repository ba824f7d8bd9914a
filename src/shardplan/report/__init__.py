"""Tables, plots and pages, for a batch's results and for single plans."""

import lazy_loader

# The public names are listed in __init__.pyi, and imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
