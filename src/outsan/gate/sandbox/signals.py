"""Signals reach the rehearsal's own processes only: a script may begin by killing the run before it."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

from outsan.gate.hooks import Table, Wrapper
from outsan.gate.sandbox.ledger import Ledger
from outsan.gate.sandbox.peers import Peers


class Signals:
    def __init__(self, journal: Ledger, peers: Peers) -> None:
        self._journal, self._peers = journal, peers

    def table(self) -> Table:
        return {"posix": {"kill": partial(self._send, 1), "killpg": partial(self._send, -1)}}

    def _send(self, sign: int, original: Wrapper, /, target: int, number: int) -> None:
        """With the `sign`, a group's id becomes negative, as for the program `kill`."""
        if number and "kill" not in self._journal.allowed.programs and not self._is_own(sign * target):
            self._journal.leave_out("programs", f"kill -{number:d} {sign * target}", ("program", "kill"))
            number = 0  # This sends nothing, and still raises if there is no such process.
        original(target, number)

    def _is_own(self, target: int) -> bool:
        process = abs(target) or os.getpgrp()
        if self._peers.is_marked("process", process):
            return True
        with suppress(AttributeError, ChildProcessError):  # macOS has `waitid` from Python 3.13.
            os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return True  # A child, which may be too young to have its mark.
        return self._peers.is_marked("process", os.getpgid(process)) if target > 0 else False
