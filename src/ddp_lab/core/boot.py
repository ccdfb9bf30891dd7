"""Runs a module of ddp_lab in any interpreter: `python boot.py MODULE [ARGS]`.

With `python=` the ranks run in the user's own environment. This file gives that the parent's ddp_lab
and nothing else of the parent's, which PYTHONPATH could not.
"""

import importlib.util
import os
import sys


def load_package() -> None:
    if "ddp_lab" in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(
        "ddp_lab", os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "__init__.py")
    )
    assert spec is not None and spec.loader is not None
    sys.modules["ddp_lab"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


# A process spawned by a rank runs this file again, under the second name.
if __name__ in ("__main__", "__mp_main__"):
    # Python put this folder first, where secrets.py would shadow the standard library's.
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(os.path.realpath(__file__))]
    load_package()
if __name__ == "__main__":
    importlib.import_module(sys.argv[1]).main(*sys.argv[2:])
