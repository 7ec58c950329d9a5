"""Patches a process once it has imported torch, counts its GRU calls, and reports them at exit.

Until then it imports only what Python has loaded or built in. A program may set variables that
torch reads when it loads, and may have modules of its own named like the standard library's.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    from fastgru.backends.interface import Route

# Each process appends a record for each label: a counter, then the label, padded with spaces.
_RECORD_BYTES, _COUNTER_BYTES = 512, 8
_counts_path = os.environ.get("FASTGRU_COUNTS", "")
_counters: dict[str, memoryview] = {}


def install() -> None:
    sys.meta_path.insert(0, _AfterTorch())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_counters.clear)
    is_reporter = os.environ.setdefault("FASTGRU_REPORTER", str(os.getpid())) == str(os.getpid())
    if is_reporter and sys.__stderr__ is not None and os.path.exists(_counts_path):
        # A shell script may have run another Python before this one, which reported for itself.
        atexit.register(_report, os.getpid(), os.path.getsize(_counts_path), os.fstat(2))


class _AfterTorch:
    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name != "torch" or self not in sys.meta_path:
            return None
        import importlib.util

        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # the program may only have asked whether torch is there
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_patch(module: "ModuleType") -> None:
            load(module)
            try:
                _patch()
            except Exception as error:  # another environment's Python must run as without us
                _new_counter(f"{sys.executable} was not patched: {error}")

        spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def _patch() -> None:
    import importlib.util

    # Look before importing, which would run any file of the program's that has our name.
    spec = importlib.util.find_spec("fastgru")
    folders = (spec and spec.submodule_search_locations) or []
    if not any(os.path.isfile(os.path.join(folder, "patching.py")) for folder in folders):
        raise ImportError("it does not find the package fastgru")
    from fastgru import patching

    patching.observer = _count
    patching.patch()


def _count(route: "Route") -> None:
    label = route.backend if route.backend != "torch" else f"PyTorch, since {route.reason}"
    if label not in _counters:
        _counters[label] = _new_counter(label)
    _counters[label][0] += 1


def _open_counts() -> int:
    # A path in /proc may lead to an unrelated file once the program has closed ours, or ended.
    if not os.path.basename(os.path.realpath(_counts_path)).startswith("fastgru-counts-"):
        raise FileNotFoundError(_counts_path)
    return os.open(_counts_path, os.O_RDWR | os.O_APPEND)


def _new_counter(label: str) -> memoryview:
    """It is mapped from the file, so the count outlasts a worker that is killed."""
    import mmap

    record = bytes(_COUNTER_BYTES) + label.encode(errors="replace")
    try:
        with open(_open_counts(), "r+b", buffering=0) as file:
            file.write(record[:_RECORD_BYTES].ljust(_RECORD_BYTES))
            memory = memoryview(mmap.mmap(file.fileno(), file.tell()))[-_RECORD_BYTES:]
    except OSError:  # this process has outlived the program
        memory = memoryview(bytearray(_COUNTER_BYTES))
    return memory[:_COUNTER_BYTES].cast("Q")


def _report(process: int, start: int, standard_error: os.stat_result) -> None:
    if process != os.getpid():  # a fork
        return
    try:
        with open(_open_counts(), "rb") as file:
            lines = _summary(file.read()[start:])
        if os.name == "posix" and not os.path.islink(_counts_path):
            os.unlink(_counts_path)
        # If the program closed its standard error, descriptor 2 may now be one of its files.
        stream = sys.__stderr__
        if stream and not stream.closed and os.path.samestat(os.fstat(2), standard_error):
            os.write(2, "".join(f"fastgru: {line}\n" for line in lines).encode())
    except OSError:  # the counts or the terminal are gone
        pass


def _summary(records: bytes) -> list[str]:
    """A line for each label. One that counted nothing is a note, and stands as it is."""
    counts: dict[str, int] = {}
    for start in range(0, len(records), _RECORD_BYTES):
        record = records[start : start + _RECORD_BYTES]
        label = record[_COUNTER_BYTES:].decode(errors="replace").rstrip()
        counts[label] = counts.get(label, 0) + int.from_bytes(
            record[:_COUNTER_BYTES], sys.byteorder
        )
    lines = [
        f"{n:,} GRU call{'s' * (n != 1)} on {label}" if n else label
        for label, n in sorted(counts.items(), key=lambda item: -item[1])
    ]
    return lines or ["the program called no nn.GRU or nn.GRUCell"]
