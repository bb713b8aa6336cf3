"""What every layer shares: settings, limits, the model interface, and facts about the machine."""
