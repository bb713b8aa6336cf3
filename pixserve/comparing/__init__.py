"""`pixserve compare`: two models on the same pictures."""
