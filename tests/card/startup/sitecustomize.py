"""Applies tests/card/answers.py in each process on the simulated cards, child processes too."""

import sys
from importlib.machinery import PathFinder

from tests.card.answers import AFTER_IMPORT


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in AFTER_IMPORT else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), AFTER_IMPORT[name](module))
        return spec


sys.meta_path.insert(0, Finder)
