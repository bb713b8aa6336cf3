"""The networks that are recognised from their weights alone, one file each."""

from ..core.traits import Traits
from .animegan import ANIMEGAN
from .compact import COMPACT
from .fast_style import FAST_STYLE
from .interface import Architecture
from .resnet_generator import RESNET_GENERATOR
from .unet_generator import UNET_GENERATOR

__all__ = ["ARCHITECTURES", "RESNET_GENERATOR", "UNET_GENERATOR", "Architecture", "Traits"]

ARCHITECTURES = (ANIMEGAN, COMPACT, UNET_GENERATOR, RESNET_GENERATOR, FAST_STYLE)
