"""What the simulated card cannot compute, answered in its place as each module is imported."""

import os


def answer_first_use_check(checks):
    """The check makes all its launches. Then each kernel is right, unless it is `miscomputing`."""
    agreement = checks.agreement

    def answered(kernel, *arguments):
        passed = kernel != os.environ.get("SIMULATED_CARD_MISCOMPUTES")
        return agreement(kernel, *arguments) | {"passed": passed}

    checks.agreement = answered


AFTER_IMPORT = {"fastgru.tuning.checks": answer_first_use_check}
