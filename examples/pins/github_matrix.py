"""Print a GitHub Actions matrix of transformers releases. workflow.yml shows how it is used."""

import json

from outsan.versions import pins

releases = [{"version": version, "pins": " ".join(pins(version))} for version in ("4.47", "4.57", "5.27")]
print(f"releases={json.dumps(releases)}")
