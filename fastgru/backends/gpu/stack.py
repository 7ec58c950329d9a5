"""All layers of a GRU as one program for each pass."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch import dtype as DType

from fastgru.backends.gpu.layer import (
    PROJECTED_SLOTS,
    Gradient,
    Layer,
    Products,
    Recurrence,
    by_name,
    saved_slots,
)
from fastgru.backends.gpu.program import NULL, Pointer, Program
from fastgru.backends.interface import (
    NO_MULTIPLIERS,
    Call,
    Gradients,
    Layout,
    Multipliers,
    Needs,
    Results,
)
from fastgru.backends.sizes import POSITIONS, STEPS


class Varies(NamedTuple):
    """The axes along which one of the `Multipliers` has more than one value."""

    layer: bool = True
    position: bool = True
    direction: bool = True
    unit: bool = True


Axes = tuple[Varies | None, ...]  # for each of the `Multipliers`, and empty if there are none


def describe_saved(call: Call, positions: int) -> tuple[int, DType]:
    """Each layer's gates, then the input of each layer but the first."""
    slots = (saved_slots(call.form) + 1) * call.layers - 1
    return positions * call.directions * call.hidden * slots, call.dtype


class Stack:
    def __init__(
        self, call: Call, recurrence: Callable[[Call], Recurrence], products: Products
    ) -> None:
        self._call, self._saved_per_position = call, describe_saved(call, 1)[0]
        dense = call.packed_positions is None and not call.cell
        self._leading = (STEPS, call.batch) if dense else (POSITIONS,)
        self._output_size = POSITIONS * (call.directions * call.hidden)  # of one layer
        self._state_size = call.directions * call.batch * call.hidden
        self._products = products
        self._recurrences = [recurrence(call)]
        if call.layers > 1:
            later = recurrence(call._replace(input_size=call.directions * call.hidden))
            self._recurrences += [later] * (call.layers - 1)
        self._forward = functools.cache(self._record_forward)
        self._backward = functools.cache(self._record_backward)

    def programs(self) -> list[Program]:
        """Compile the call's passes. Multipliers pick no binary, so these programs have none."""
        needs = self._call.needs
        forward = self._forward(needs is not None, ())
        return [forward] if needs is None else [forward, self._backward(needs, ())]

    def new_saved(self, x: Tensor) -> Tensor:
        return x.new_empty(x.numel() // self._call.input_size * self._saved_per_position)

    def forward(
        self,
        x: Tensor,
        h0: Tensor | None,
        weights: Sequence[Tensor],
        layout: Layout,
        multipliers: Multipliers,
        saved: Tensor | None,
    ) -> Results:
        factors, axes = ((), ()) if multipliers is NO_MULTIPLIERS else self._factors(multipliers, x)
        program = self._forward(saved is not None, axes)
        steps, positions = layout.steps(x), x.numel() // self._call.input_size
        return program.run(h0, x, saved, *layout, *weights, *factors, sizes=(steps, positions))

    def backward(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        layout: Layout,
        multipliers: Multipliers,
        saved: Tensor,
        grad_output: Tensor | None,
        grad_h_n: Tensor | None,
        needs: Needs,
    ) -> Gradients:
        factors, axes = ((), ()) if multipliers is NO_MULTIPLIERS else self._factors(multipliers, x)
        program = self._backward(needs, axes)
        sizes = layout.steps(x), x.numel() // self._call.input_size
        of_x, of_h0, of_decay, of_hold, *of_weights = program.run(
            grad_output, grad_h_n, x, saved, *layout, *weights, *factors, sizes=sizes
        )
        return Gradients(of_x, of_h0, of_weights, of_decay, of_hold)

    def _factors(self, multipliers: Multipliers, x: Tensor) -> tuple[Multipliers, Axes]:
        decay, of_decay = self._by_position(multipliers.decay, x)
        hold, of_hold = self._by_position(multipliers.hold, x)
        of_masks = [None if mask is None else Varies() for mask in multipliers[2:]]
        return Multipliers(decay, hold, *multipliers[2:]), (of_decay, of_hold, *of_masks)

    def _by_position(self, factor: Tensor | None, x: Tensor) -> tuple[Tensor | None, Varies | None]:
        """Positions have one stride in the kernels, so steps and rows vary together."""
        if factor is None:
            return None, None
        layers, *leading, directions, units = factor.shape
        if layers > 1:  # in full, so that each layer's part starts aligned
            call = self._call
            return factor.expand(-1, *x.shape[:-1], call.directions, call.hidden), Varies()
        varies = Varies(False, max(leading) > 1, directions > 1, units > 1)
        return factor.expand(-1, *x.shape[:-1], -1, -1) if varies.position else factor, varies

    def _new_program(self) -> Program:
        # The kernels rely on each tensor starting as aligned as a row of the state.
        call = self._call
        return Program(call.device, call.dtype, call.hidden * call.dtype.itemsize)

    def _record_forward(self, saves: bool, axes: Axes) -> Program:
        call, program = self._call, self._new_program()
        (h0,) = program.given(1)
        layers, masks = self._layers(program, saves, axes)
        output = program.new((*self._leading, call.directions * call.hidden))
        h_n = (
            program.scratch("h_n", self._state_size) if call.cell else program.new(call.state_shape)
        )
        for index, (layer, recurrence) in enumerate(zip(layers, self._recurrences, strict=True)):
            layer.h0 = program.at(h0, index * self._state_size)
            layer.h_n = program.at(h_n, index * self._state_size)
            above = call.layers - 1 - index
            if not saves:  # the layers alternate between the output's memory and one workspace
                layer.x = layers[index - 1].output if index else layer.x
                layer.output = program.scratch("output", self._output_size) if above % 2 else output
            else:
                layer.output = layers[index + 1].x if above else output
            if index:
                self._apply_dropout(program, layer.x, masks, index)
            if not recurrence.projects:
                if not saves:
                    layer.gates = program.scratch("gates", PROJECTED_SLOTS * self._output_size)
                self._products.project(program, call, layer)
            recurrence.forward(program, layer)
        return program.returns(output, NULL if call.cell else h_n)

    def _record_backward(self, needs: Needs, axes: Axes) -> Program:
        call, program = self._call, self._new_program()
        grad, grad_h_n = program.given(2)
        layers, masks = self._layers(program, True, axes)
        grad_x = program.new((*self._leading, call.input_size)) if needs.x else NULL
        grad_h0 = program.new(call.state_shape) if needs.h0 else NULL
        full = (call.layers, *self._leading, call.directions, call.hidden)
        grad_decay, grad_hold = (
            program.new(full) if on else NULL for on in (needs.decay, needs.hold)
        )
        for index in reversed(range(call.layers)):
            layer = layers[index]
            layer.grad_output = grad
            layer.grad_h_n = program.at(grad_h_n, index * self._state_size)
            layer.grad_h0 = program.at(grad_h0, index * self._state_size)
            layer.grad_decay = program.at(grad_decay, index * self._output_size)
            layer.grad_hold = program.at(grad_hold, index * self._output_size)
            layer.gate_grads = program.scratch("gate_grads", len(Gradient) * self._output_size)
            self._recurrences[index].backward(program, layer)
            if needs.weights:
                own = call.directions * call.weights_per_direction
                groups = (needs.groups,) if needs.groups else ()
                shapes = call.weight_shapes[index * own : (index + 1) * own]
                layer.grad_weights = tuple(program.new((*groups, *shape)) for shape in shapes)
                layer.groups = needs.groups
                self._products.weight_gradients(program, call, layer)
            # The recurrence has read the layer's own gradient, so the next may take its place.
            grad = layer.grad_x = program.scratch("grad", self._output_size) if index else grad_x
            if grad:
                self._products.input_gradient(program, call, layer)
            if index:
                self._apply_dropout(program, grad, masks, index)
        of_weights = [pointer for layer in layers for pointer in layer.grad_weights]
        return program.returns(grad_x, grad_h0, grad_decay, grad_hold, *of_weights)

    def _layers(self, program: Program, saves: bool, axes: Axes) -> tuple[list[Layer], Pointer]:
        """Take the arguments that both passes have. Also return the dropout masks."""
        call, layers = self._call, []
        x, saved, offsets, lengths, reset = program.given(5)
        weights = [
            program.given(call.weights_per_direction * call.directions) for _ in range(call.layers)
        ]
        pointers = [
            p if varies else NULL for p, varies in zip(program.given(len(axes)), axes, strict=True)
        ]
        decay, hold, recurrent_mask, masks = pointers or [NULL] * len(Multipliers._fields)
        saved, slots = (saved, saved_slots(call.form)) if saves else (NULL, PROJECTED_SLOTS)
        for index, own in enumerate(weights):
            fields = by_name(own, call.directions)
            for name, pointer, varies in zip(("decay", "hold"), (decay, hold), axes, strict=False):
                if varies:
                    fields |= self._factor_fields(program, name, pointer, varies, index)
            if index:
                x = program.at(saved, (call.layers * slots + index - 1) * self._output_size)
            layer = Layer(
                steps=STEPS,
                batch=call.batch,
                directions=call.directions,
                positions=POSITIONS,
                input_size=call.directions * call.hidden if index else call.input_size,
                slots=slots,
                offsets=offsets,
                lengths=lengths,
                reset=reset,
                x=x,
                gates=program.at(saved, index * slots * self._output_size),
                recurrent_mask=program.at(recurrent_mask, index * self._state_size),
                **fields,  # type: ignore[arg-type]
            )
            layers.append(layer)
        return layers, masks

    def _factor_fields(
        self, program: Program, name: str, pointer: Pointer, varies: Varies, layer: int
    ) -> dict[str, int]:
        """Where `decay` or `hold` lies for that layer, and its strides."""
        units = self._call.hidden if varies.unit else 1
        position = units * self._call.directions if varies.direction else units
        return {
            name: program.at(pointer, layer * self._output_size) if varies.layer else pointer,
            f"{name}_position": position * varies.position,
            f"{name}_direction": units * varies.direction,
            f"{name}_unit": int(varies.unit),
        }

    def _apply_dropout(self, program: Program, tensor: Pointer, masks: Pointer, index: int) -> None:
        """Apply dropout in place to the input of that layer, or to its gradient."""
        if masks:
            shape, mask = (self._output_size,), program.at(masks, (index - 1) * self._output_size)
            program.apply(Tensor.mul_, (tensor, shape), (mask, shape))
