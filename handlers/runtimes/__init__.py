"""The ways to run a network, one file each, and the choice between them."""
