"""One wrapper for each inference engine. It opens a model file and runs it on named arrays."""
