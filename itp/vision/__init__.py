"""Image encoders and image classifiers for table rows. Requires the `vision` extra."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, so that an encoder does not import OpenCV.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
