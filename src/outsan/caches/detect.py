"""Recognises a cache, by value or by the name of its field, without importing transformers."""

from __future__ import annotations

from collections.abc import Mapping

from outsan import registry

CACHE_FIELD = "past_key_values"
# Recurrent models used to name the field `cache_params`. In 5.27 every model names it `cache`.
CACHE_SPELLINGS = (CACHE_FIELD, "cache", "cache_params")

# Fields that hold a tuple cache on some version: Mimi's, Moshi's and CSM's second decoder, and Reformer's.
_FIELDS = frozenset(CACHE_SPELLINGS) | {
    "encoder_past_key_values",
    "decoder_past_key_values",
    "depth_past_key_values",
    "depth_decoder_past_key_values",
    "past_buckets_states",
}
# Ordinary words, which mean a cache only in the outputs of these families.
_FAMILY_FIELDS = {"Rwkv": "state", "XLNet": "mems", "TransfoXL": "mems"}

# Remote and vendored model code copies a cache class instead of inheriting it, but keeps its attributes.
_SIGNATURES = (
    {"key_cache", "value_cache"},
    {"conv_states", "ssm_states"},
    {"conv_states", "recurrent_states"},
)


def is_cache(value: object) -> bool:
    """Whether `value` is a cache object. A tuple or list is known as a cache only by its field's name."""
    cls = type(value)
    registration = registry.lookup(cls)
    if registration is not None:
        return registration.cache
    if issubclass(cls, (tuple, list, Mapping)):
        return False
    named = [base for base in cls.__mro__ if base.__name__.endswith("Cache")]
    if not named:
        return False
    if any(_defines_caches(base.__module__) for base in named):
        return True
    # Caches are dropped silently, so outside transformers the name of the class is not enough.
    attributes = vars(value) if any("__dict__" in vars(base) for base in cls.__mro__) else {}
    return hasattr(cls, "get_seq_length") or any(
        all(name in attributes for name in signature) for signature in _SIGNATURES
    )


def _defines_caches(module: object) -> bool:
    # The wrappers in `transformers.integrations` are named "...WithStaticCache", and are models.
    return str(module).startswith(
        ("transformers.cache_utils", "transformers.models.", "transformers.generation.")
    )


def cache_fields(output_class: type) -> frozenset[str]:
    """The fields of a `ModelOutput` class that hold a cache in any form, tuples and lists included."""
    known = _FIELDS | {
        field
        for base in output_class.__mro__
        if hasattr(base, "__dataclass_fields__")  # torch.compile cannot read the names of the built-in ones.
        for family, field in _FAMILY_FIELDS.items()
        if base.__name__.startswith(family)
    }
    declared = getattr(output_class, "__dataclass_fields__", {})
    # An output can be given keys beyond its fields, so the usual spellings count even when undeclared.
    return frozenset(name for name in known if name in declared or name in CACHE_SPELLINGS)
