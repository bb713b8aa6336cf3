"""Runs a picture of any size within a memory budget: whole, in exact bands, or in tiles."""
