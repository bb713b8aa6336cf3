"""The Ray engine. Only a child process imports it, and so Ray. See docs/reference/ray.md."""
