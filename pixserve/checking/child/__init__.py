"""The process in which `check` runs an archive. It imports nothing else of pixserve."""
