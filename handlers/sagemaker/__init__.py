"""The adapter for SageMaker's toolkit: inference hooks for people's own scripts."""
