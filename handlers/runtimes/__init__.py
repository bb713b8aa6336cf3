"""The ways to run a network, and the choice between them."""
