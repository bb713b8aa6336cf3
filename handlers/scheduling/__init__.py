"""The one pipeline of decoding, computing and encoding, for requests, clips and files."""
