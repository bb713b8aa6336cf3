"""A handler file for torch-model-archiver. `pixserve config --handler` prints its path.

The archiver copies this file alone, so its import is absolute.
"""

from pixserve.handlers.torchserve.entry import handle

__all__ = ["handle"]
