"""Records a network as a graph, by running it on a tensor without data."""
