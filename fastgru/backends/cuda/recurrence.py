"""The recurrence as one launch of a CUDA kernel, and which calls each can serve."""

from array import array

from fastgru.backends.cuda import arguments, driver, variants
from fastgru.backends.gpu.layer import Layer
from fastgru.backends.gpu.program import NULL, Late, Program
from fastgru.backends.interface import Call


def problem(call: Call, kernel: str) -> str | None:
    """Why NVRTC, the card or that kernel cannot serve this call, or None if they can."""
    later = [call._replace(input_size=call.directions * call.hidden)] * (call.layers > 1)
    try:
        for layer in (call, *later):
            for which in ("forward", "backward") if call.training else ("forward",):
                geometry = variants.geometry(kernel, which, layer, driver.card(call.device))
                driver.load(geometry.variant, call.device)
    except variants.KernelError as error:
        return str(error)
    return None


class Recurrence:
    def __init__(self, call: Call, kernel: str) -> None:
        self._call, self._kernel, self._card = call, kernel, driver.card(call.device)
        self._forward = variants.geometry(kernel, "forward", call, self._card)
        self.projects = bool(self._forward.variant.projects)

    def forward(self, program: Program, layer: Layer) -> None:
        self._add(program, layer, self._forward, arguments.FORWARD)

    def backward(self, program: Program, layer: Layer) -> None:
        geometry = variants.geometry(self._kernel, "backward", self._call, self._card)
        self._add(program, layer, geometry, arguments.BACKWARD)

    def _add(
        self, program: Program, layer: Layer, geometry: variants.Geometry, struct: arguments.Struct
    ) -> None:
        call, fields = self._call, struct.fields
        kernel, grid = driver.load(geometry.variant, call.device), geometry.grid
        program.context = kernel.context
        program.binaries.add(repr(geometry.variant))
        program.blocks_wait |= geometry.variant.cooperative or geometry.variant.blocks > 1
        exchange = program.piece(geometry.exchange_bytes, 0xFF) if geometry.exchange_bytes else NULL
        given = vars(layer) | geometry._asdict() | {"saved": layer.gates, "exchange": exchange}
        template, enqueue = array("Q", bytes(8 * len(fields))), kernel.enqueue
        pointers, steps, steps_field = [], program.late(layer.steps), struct.index["steps"]
        for index, (name, kind) in enumerate(fields.items()):
            if kind[-1] != "*":
                template[index] = 0 if index == steps_field else given[name]
            elif given[name]:
                pointers.append((index, given[name]))

        def launch(_: object, addresses: list[int], stream: int, late: Late) -> None:
            words = template[:]
            words[steps_field] = late[steps]
            for index, pointer in pointers:
                words[index] = addresses[pointer]
            enqueue(grid, words, stream)

        program.steps.append(launch)
