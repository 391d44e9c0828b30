"""Run your own project's tests on several releases of transformers.

nox needs outsan beside it, but not torch. In a clone of outsan, run `pip install --no-deps .`
"""

import nox

from outsan.versions import pins


@nox.session
@nox.parametrize("transformers", ["4.47", "4.57", "5.27"])
def tests(session, transformers):
    session.install(".", "pytest", *pins(transformers))
    session.run("pytest")
