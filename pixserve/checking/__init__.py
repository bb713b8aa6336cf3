"""Finds out what is wrong with an archive (`check`), a machine (`doctor`) or a server (`logs`)."""
