"""`python -m fastgru`. Each command is imported late, because `run` must not load torch."""

import os
import sys


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["run"]:
        if sys.path[0] == os.getcwd():  # where the program may have a random.py of its own
            del sys.path[0]
        from fastgru.cli import run

        return run.run(arguments[1:])  # they are Python's and the program's, and stay unparsed

    import argparse

    from fastgru.cli import bench, info, tune

    commands = {
        "info": (info, "say what is built and usable, and why not"),
        "bench": (bench, "time your own shape beside nn.GRU"),
        "tune": (tune, "fit the choice of kernels to your GPU"),
    }
    parser = argparse.ArgumentParser(prog="python -m fastgru")
    subparsers = parser.add_subparsers(dest="command", required=True)
    subparsers.add_parser("run", help="run any program with its GRUs on our kernels")
    for name, (module, summary) in commands.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if module is not info:
            module.add_arguments(subparser)
    args = parser.parse_args(arguments)
    return commands[args.command][0].run(args)


if __name__ == "__main__":
    sys.exit(main())
