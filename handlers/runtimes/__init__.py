"""The targets that run a network as a whole: torch, its compilers, and backends."""
