"""What a model takes and gives as tensors, and the models that make no pictures."""
