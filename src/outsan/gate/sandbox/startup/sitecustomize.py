"""Python imports this before a confined script's first line, since its folder leads PYTHONPATH."""

import os
import sys


def _start() -> None:
    import json
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    settings = json.loads(os.environ["OUTSAN_SANDBOX"])
    # The interpreter may belong to another environment, which must see nothing else of outsan's.
    spec = PathFinder.find_spec("outsan", [settings["source"]])
    assert spec is not None and spec.loader is not None, f"outsan is not in {settings['source']}"  # noqa: PT018
    sys.modules["outsan"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["outsan"])

    from outsan.gate.sandbox.sandbox import join

    join(settings)


def _chain() -> None:
    """Run the `sitecustomize` that this one hides."""
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


try:
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]  # noqa: PTH120
    _start()
except BaseException:  # Python would print the error and run the script all the same.
    sys.stderr.write("outsan could not confine this process, so the script was not run.\n")
    sys.excepthook(*sys.exc_info())
    sys.stderr.flush()
    os._exit(70)
_chain()
