"""Each Python process under `python -m fastgru run` starts here, so any version must parse this."""

import os
import sys

if __name__ == "sitecustomize":
    if sys.version_info >= (3, 11):  # noqa: UP036
        import _fastgru_hook

        _fastgru_hook.install()
    sys.path.remove(os.path.dirname(__file__))
    # Now the one that this file hides. If there is none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")
