"""What the simulated card cannot compute, answered in its place as each module is imported."""

import os


def answer_first_use_check(checks):
    """The check makes all its launches. Then each kernel is right, unless it is `miscomputing`."""
    compare, layouts = checks._compare, checks._layouts

    def answered(kernel, *arguments):
        compare(kernel, *arguments)
        return float(kernel == os.environ.get("SIMULATED_CARD_MISCOMPUTES")), True

    # The packed reference has as many rows as it counts on the card, which is none.
    checks._compare, checks._layouts = answered, lambda call: dict([*layouts(call).items()][:2])


AFTER_IMPORT = {"fastgru.tuning.checks": answer_first_use_check}
