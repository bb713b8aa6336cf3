"""The error for a choice that pixserve will not make for the user."""

from __future__ import annotations

from ..errors import ModelError, SettingsError


class Undecided(SettingsError, ModelError):
    """`assumed` are the settings that an archive of the first version was built and tried with."""

    def __init__(self, message: str, **assumed: str) -> None:
        super().__init__(message)
        self.assumed = assumed
