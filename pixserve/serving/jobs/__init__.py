"""Jobs: requests that are kept on disk until they are done, whatever happens to the server."""
