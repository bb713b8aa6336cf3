"""The adapter between Ray and the `Worker`. It needs neither pixserve nor TorchServe installed."""
