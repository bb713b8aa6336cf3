"""`--script`: a user's own `load_model` and `predict`, or SageMaker's hooks, run unchanged."""
