"""Runs a network on a picture of any size within a memory budget: whole, in bands or in tiles."""
