"""Deploys archives to SageMaker with boto3 alone, calls them, and deletes them."""
