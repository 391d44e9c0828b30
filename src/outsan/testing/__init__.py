"""Tiny models, their batches, and assertions, for your tests as much as for outsan's."""

from outsan.testing.assertions import assert_plain

__all__ = ["assert_plain"]
