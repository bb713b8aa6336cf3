"""From an HTTP request to an image and its options, and from a result back to a reply."""
