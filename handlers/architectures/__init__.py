"""The networks that are recognised from their weights alone, one file each."""

from .animegan import ANIMEGAN
from .compact import COMPACT

ARCHITECTURES = (ANIMEGAN, COMPACT)
