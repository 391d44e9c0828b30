"""What the rules cannot know about single model types."""

from typing import Any

# Arguments for the full-size config, where the class's defaults do not run or leave out what is special.
DEFAULTS: dict[str, dict[str, Any]] = {}

# Tiny sizes that win over the rules. A field that the installed version lacks is ignored.
TINY: dict[str, dict[str, Any]] = {}
