"""Animations and videos: cut into segments, run frame by frame, and joined again."""
