"""Recognises caches, converts them to the legacy tuple, and rebuilds them from it."""

from outsan.caches.detect import CACHE_FIELD, CACHE_SPELLINGS, cache_fields, is_cache
from outsan.caches.reading import read, to_legacy
from outsan.caches.rebuilding import from_legacy

__all__ = ["CACHE_FIELD", "CACHE_SPELLINGS", "cache_fields", "from_legacy", "is_cache", "read", "to_legacy"]
