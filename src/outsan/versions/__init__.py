"""The releases of transformers, environments for them, and the comparison of a model across them.

Importing this package does not import torch, so a noxfile can use it.
"""

from outsan.versions.releases import pins

__all__ = ["pins"]
