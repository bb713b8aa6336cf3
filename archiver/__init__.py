"""Builds and reads archives."""
