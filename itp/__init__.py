"""In-table prediction: fill gaps, recover columns, suggest values and find wrong cells."""

import lazy_loader

__version__ = "0.3.0"

# The public names are listed in __init__.pyi and imported on first use, so that `itp --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
