"""Bytes before any codec reads them: what kind of file they are, text, and framed messages."""
