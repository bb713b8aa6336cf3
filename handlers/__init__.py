"""What runs inside a serving worker. A copy travels in every archive."""
