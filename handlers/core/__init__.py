"""What every layer shares: settings, options, limits, tensors and the model interface."""
