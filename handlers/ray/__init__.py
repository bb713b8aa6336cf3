"""The adapter between Ray and the handlers. It needs neither pixserve nor TorchServe installed."""
