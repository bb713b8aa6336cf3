"""`pixserve run`: files and folders through a model, with no server."""
