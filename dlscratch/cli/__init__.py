"""The command line that the chapter scripts share."""

from dlscratch.cli._chapter import Chapter
from dlscratch.cli._values import positive_float, positive_int

__all__ = ["Chapter", "positive_float", "positive_int"]
