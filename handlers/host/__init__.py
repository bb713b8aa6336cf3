"""The machine that this process runs on: its cores, memory, disk and installed packages."""
