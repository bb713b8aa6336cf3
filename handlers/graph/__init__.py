"""A network at one image size, as a graph in which any rows of any feature map can be computed."""
