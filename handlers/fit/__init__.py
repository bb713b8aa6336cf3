"""Fits a picture of any size to a network: padding, bands and tiles."""
