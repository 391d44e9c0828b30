"""Keeps a script from changing real files, running programs and writing to servers. See docs/confinement.md.

Python's own functions are wrapped by `files`, `natives`, `programs`, `http_clients`, `sockets` and `hub`.
`audit` refuses what escapes them in Python, and `kernel` what escapes in native code.
"""

from typing import TYPE_CHECKING

from outsan.lazy import on_first_use as _on_first_use

if TYPE_CHECKING:
    from outsan.gate.sandbox.allowed import Allowed
    from outsan.gate.sandbox.ledger import Refused
    from outsan.gate.sandbox.sandbox import Sandbox, Withheld, excuse, training_has_begun
else:
    # The supervisor's process needs few of the modules, and has to start quickly.
    _HOMES = {"Allowed": "allowed", "Refused": "ledger"}
    _HOMES |= dict.fromkeys(("Withheld", "Sandbox", "excuse", "training_has_begun"), "sandbox")
    __getattr__, __dir__ = _on_first_use(globals(), _HOMES)

__all__ = ["Allowed", "Refused", "Sandbox", "Withheld", "excuse", "training_has_begun"]
