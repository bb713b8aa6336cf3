"""Photo in, PNG out: serve an image generator with one command."""

from pathlib import Path as _Path

# In a checkout, handlers/, archiver/ and plugin/ lie beside this package instead of inside it.
if not _Path(__file__).with_name("handlers").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))
