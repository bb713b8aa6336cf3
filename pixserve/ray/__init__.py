"""The Ray engine. See docs/ray.md.

Ray is imported only in a child process, the driver. `server`, `files` and `driver` are the
caller's side of it, and the other modules run inside it.
"""
