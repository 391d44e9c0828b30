"""Keeps a script from changing real files, running programs and uploading. See docs/confinement.md."""

from outsan.scripts.confinement.journal import Refused
from outsan.scripts.confinement.sandbox import Record, Sandbox, training_has_begun, was_refused

__all__ = ["Record", "Refused", "Sandbox", "training_has_begun", "was_refused"]
