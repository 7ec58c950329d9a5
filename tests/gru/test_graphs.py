"""`torch.compile`, export and the other tools that turn a model into a graph."""

import io

import pytest
import torch
import torch._dynamo
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence

import fastgru
from fastgru.backends.interface import Layout, Multipliers
from fastgru.gru.arguments import Options
from fastgru.gru.compiled import arguments_of
from fastgru.gru.plan import plan_of
from tests.oracle import assert_close, gradients, pair

pytestmark = pytest.mark.filterwarnings("ignore")
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.first, self.last = nn.Linear(2, 3), nn.Linear(5, 4)
        self.gru = fastgru.GRU(3, 5, 2, **options)

    def forward(self, x, lengths=None, reset=None):
        output, h_n = self.gru(self.first(x), lengths=lengths, reset=reset)
        return self.last(output), h_n


@torch._dynamo.config.patch(error_on_recompile=True)
def assert_compiles_once(function, parameters, calls, compiler):
    compiled = torch.compile(function, backend=compiler, fullgraph=True, dynamic=True)
    for arguments in calls:
        outputs, expected = compiled(*arguments), function(*arguments)
        assert_close(outputs, expected)
        assert_close(gradients(outputs, parameters), gradients(expected, parameters))


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(("name", "compiler"), [("auto", "inductor"), ("triton", "aot_eager")])
def test_one_graph_for_any_number_of_steps(name, compiler, extras):
    device = "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
    model = Model(batch_first=extras).to(device)
    calls = []
    for steps in (7, 9):
        x = torch.randn((6, steps, 2) if extras else (steps, 6, 2), device=device)
        options = (torch.randint(steps + 1, (6,)), torch.rand(6, steps) < 0.3)
        calls.append((x, *options) if extras else (x,))
    with fastgru.backend(name):
        assert_compiles_once(model, list(model.parameters()), calls, compiler)


def test_functional_compiles_without_the_rnn_flag():
    weights = list(nn.GRU(3, 5, bidirectional=True).parameters())

    def function(x, h0):
        return fastgru.functional.gru(x, h0, weights, bidirectional=True)

    calls = [(torch.randn(steps, 4, 3), torch.randn(2, 4, 5)) for steps in (6, 11)]
    with torch._dynamo.config.patch(allow_rnn=False):
        assert_compiles_once(function, weights, calls, "aot_eager")


def test_cell_compiles():
    cell = fastgru.GRUCell(3, 5)
    calls = [(torch.randn(batch, 3),) for batch in (6, 11)]
    assert_compiles_once(lambda x: [cell(x, cell(x))], list(cell.parameters()), calls, "aot_eager")


def test_packed_input_under_compile():
    ours, stock = pair(3, 5, bidirectional=True)
    packed = pack_padded_sequence(torch.randn(4, 3, 3), [2, 4, 1], enforce_sorted=False)
    output, h_n = torch.compile(ours, backend="aot_eager")(packed)
    expected, expected_h_n = stock(packed.double())
    assert_close((output.data, h_n), (expected.data, expected_h_n))


def test_compiled_graph_checks_lengths_and_follows_the_backend():
    ours, _ = pair(3, 5)
    compiled, x = torch.compile(ours, backend="aot_eager"), torch.randn(4, 2, 3)
    with pytest.raises(RuntimeError, match="lengths must lie"):
        compiled(x, lengths=torch.tensor([5, 1]))
    for name, is_ours in (("cpu", True), ("torch", False)):
        with fastgru.backend(name), torch.profiler.profile() as profile:
            compiled(x)
        assert any(event.name == "fastgru::scan" for event in profile.events()) == is_ours


def test_higher_derivatives_of_a_compiled_module_are_not_silently_wrong():
    ours, stock = pair(3, 5)
    compiled, x = torch.compile(ours, backend="eager"), torch.randn(4, 2, 3)
    results = []
    for module, given in ((compiled, x.clone()), (stock, x.double())):
        first = gradients(module(given.requires_grad_()), [given], create_graph=True)
        second = gradients([first[0].square()], [given])
        with torch.autograd.forward_ad.dual_level():
            output, _ = module(torch.autograd.forward_ad.make_dual(given, given.cos()))
            results.append([*second, torch.autograd.forward_ad.unpack_dual(output).tangent])
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [None, torch.tensor([4, 2, 1])])
def test_opcheck(dtype, lengths):
    weights = list(nn.GRU(3, 5, bidirectional=True, dtype=dtype).parameters())
    x = torch.randn(4, 3, 3, dtype=dtype, requires_grad=True)
    h0 = torch.randn(2, 3, 5, dtype=dtype, requires_grad=True)
    call = plan_of(x, h0, weights, Options(True, bidirectional=True), lengths)[0].spec.call

    def arguments(x, h0, *weights):
        return arguments_of(call, (x, h0, weights, Layout(lengths=lengths), Multipliers()))

    torch.library.opcheck(torch.ops.fastgru.scan, arguments(x, h0, *weights))
    detached = arguments(*(tensor.detach() for tensor in (x, h0, *weights)))
    output, h_n, saved = torch.ops.fastgru.scan(*detached)
    torch.library.opcheck(torch.ops.fastgru.scan_backward, (saved, output, h_n, *detached))


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_the_stock_operator(strict):
    model, x = Model().eval(), torch.randn(6, 3, 2)
    program = torch.export.export(model, (x,), strict=strict)
    targets = [str(node.target) for node in program.graph.nodes]
    assert "aten.gru.input" in targets and not any("fastgru" in target for target in targets)
    assert_close(program.module()(x + 1), model(x + 1))


@needs_jit
def test_trace_gives_the_stock_operator():
    model = Model().eval()
    traced, x = torch.jit.trace(model, torch.randn(6, 3, 2)), torch.randn(9, 4, 2)
    assert "aten::gru" in str(traced.inlined_graph)
    stored = io.BytesIO()
    torch.jit.save(traced, stored)
    assert_close(torch.jit.load(io.BytesIO(stored.getvalue()))(x), model(x))


@needs_jit
def test_trace_of_packed_input_takes_any_batch():
    ours = fastgru.GRU(3, 5).requires_grad_(False)

    def function(x, lengths):
        return ours(pack_padded_sequence(x, lengths, enforce_sorted=False))[1]

    traced = torch.jit.trace(function, (torch.randn(4, 3, 3), torch.tensor([2, 4, 1])))
    call = torch.randn(6, 2, 3), torch.tensor([5, 6])
    assert_close(traced(*call), function(*call))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_computation(pre_dispatch):
    ours, target = fastgru.GRU(3, 5).requires_grad_(False), torch.ones(4, 2).long()
    function = lambda x: fastgru.masked_cross_entropy(ours(x)[0], target)  # noqa: E731
    graph, x = (
        make_fx(function, pre_dispatch=pre_dispatch)(torch.randn(4, 2, 3)),
        torch.ones(4, 2, 3),
    )
    assert_close(graph(x), function(x))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_of_the_bare_module(tmp_path, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    module, x, path = fastgru.GRU(3, 5, batch_first=True), torch.randn(2, 4, 3), tmp_path / "m.onnx"
    torch.onnx.export(module.eval(), (x,), path, input_names=["x"], dynamo=dynamo)
    outputs = runtime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(map(torch.from_numpy, outputs), module(x))
    with pytest.raises(TypeError, match="keyword"):
        module(x, None, [4, 4])


def random_keywords(names, steps, batch):
    given = {
        "lengths": torch.randint(steps + 1, (batch,)),
        "reset": torch.rand(steps, batch) < 0.3,
        "decay": torch.rand(steps, batch),
        "hold": torch.rand(steps, batch, 5),
    }
    return {name: given[name] for name in names}


@pytest.mark.parametrize("names", ["lengths", "reset", "decay", "hold", "lengths reset decay hold"])
def test_the_legacy_onnx_exporter_takes_keywords(tmp_path, names):
    runtime = pytest.importorskip("onnxruntime")
    module, names, path = fastgru.GRU(3, 5).eval(), names.split(), tmp_path / "model.onnx"
    example, keywords = (random_keywords(names, 4, 6) for _ in range(2))
    x = torch.randn(4, 6, 3)
    torch.onnx.export(module, (x,), path, kwargs=example, input_names=["x", *names], dynamo=False)
    feed = {name: tensor.numpy() for name, tensor in {"x": x + 1, **keywords}.items()}
    outputs = runtime.InferenceSession(path).run(None, feed)
    assert_close(map(torch.from_numpy, outputs), module(x + 1, **keywords))


def random_call():
    return torch.randn(6, 3, 2), torch.randint(7, (3,)), torch.rand(6, 3) < 0.3


def test_lengths_and_resets_stay_inputs_of_an_exported_graph():
    model, call = Model().eval(), random_call()
    assert_close(torch.export.export(model, random_call()).module()(*call), model(*call))


@needs_jit
def test_lengths_and_resets_stay_inputs_of_a_trace():
    model, call = Model().eval(), random_call()
    traced = torch.jit.trace(model, random_call())
    assert_close(traced(*call), model(*call))
    with pytest.raises(RuntimeError):  # the loop is unrolled, so other lengths of input are refused
        traced(torch.randn(7, 3, 2), call[1], torch.rand(7, 3) < 0.3)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("extras", [False, True])
def test_onnx(tmp_path, dynamo, extras):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    model, path, count = Model().eval(), str(tmp_path / "model.onnx"), 3 if extras else 1
    torch.onnx.export(model, random_call()[:count], path, dynamo=dynamo)
    assert extras or "GRU" in {node.op_type for node in onnx.load(path).graph.node}
    session, call = runtime.InferenceSession(path), random_call()[:count]
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), call, strict=True)}
    assert_close(map(torch.from_numpy, session.run(None, feed)), model(*call))


@needs_jit
def test_revert_serves_the_tools_that_know_only_stock():
    model, x = nn.Sequential(fastgru.GRU(3, 5)), torch.randn(4, 2, 3)
    expected = model(x)
    fastgru.revert(model)
    assert_close(torch.jit.script(model)(x), expected)
    assert_close(torch.fx.symbolic_trace(model)(x), expected)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.GRU})
    assert type(quantised[0]) is not nn.GRU
    assert_close(quantised(x), expected, 0.05)


@needs_jit
@pytest.mark.parametrize("tool", [torch.jit.script, torch.fx.symbolic_trace])
@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell])
def test_a_tool_that_needs_the_stock_class_names_the_cure(tool, kind):
    with pytest.raises(TypeError, match=r"revert.*patch"):
        tool(fastgru.convert(nn.Sequential(kind(3, 5))))


class WithLengths(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.gru = fastgru.GRU(3, 5, 2, **options)

    def forward(self, x, lengths, h0=None):
        return self.gru(x, h0, lengths=lengths)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"bidirectional": True}, {"reset_after": False, "activation": "relu", "bias": False}],
)
def test_lengths_export_as_the_onnx_operator_for_any_size(tmp_path, dynamo, options):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    model, path = WithLengths(**options).eval(), str(tmp_path / "model.onnx")
    with_state = "bidirectional" in options

    def call(steps, lengths):
        state = [torch.randn(4, len(lengths), 5)] * with_state
        return torch.randn(steps, len(lengths), 3), torch.tensor(lengths), *state

    axes = {"x": {0: "steps", 1: "batch"}, "lengths": {0: "batch"}}
    axes |= {"h0": {1: "batch"}} if with_state else {}
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(model, call(6, [6, 2]), path, input_names=[*axes], dynamo=dynamo, **dynamic)
    nodes = [node for node in onnx.load(path).graph.node if node.op_type == "GRU"]
    assert len(nodes) == 2 and all(node.input[4] for node in nodes)
    other = call(9, [3, 0, 9, 1, 5])
    feed = {name: tensor.numpy() for name, tensor in zip(axes, other, strict=True)}
    assert_close(
        map(torch.from_numpy, runtime.InferenceSession(path).run(None, feed)), model(*other)
    )


class Unrolled(nn.Module):
    """No ONNX operator serves its second GRU."""

    def __init__(self, keyword=None, **options):
        super().__init__()
        self.keyword, self.before = keyword, fastgru.GRU(3, 3, batch_first=True, activation="relu")
        self.gru = fastgru.GRU(3, 5, batch_first=True, **options)

    def forward(self, x):
        keywords = {self.keyword: x[..., 0] > 0} if self.keyword else {}
        return self.gru(self.before(x)[0], **keywords)


@pytest.mark.parametrize("options", [{"zoneout": 0.2}, {"keyword": "reset"}, {"keyword": "hold"}])
def test_the_legacy_onnx_exporter_unrolls_only_a_fixed_length(tmp_path, options):
    runtime = pytest.importorskip("onnxruntime")
    model, path, x = Unrolled(**options).eval(), tmp_path / "model.onnx", torch.randn(5, 4, 3)

    def export(axes):
        settings = {"input_names": ["x"], "dynamic_axes": {"x": axes}, "dynamo": False}
        torch.onnx.export(model, (x[:2],), path, **settings)

    with pytest.raises(RuntimeError, match="fixed number of steps"):
        export({1: "steps"})
    export({0: "batch"})
    outputs = runtime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(map(torch.from_numpy, outputs), model(x))


def test_an_export_on_another_thread_leaves_a_call_alone(monkeypatch):
    gru, x = fastgru.GRU(3, 5), torch.randn(4, 2, 3)
    expected = gru(x, lengths=[4, 2])
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    for flag in ("_is_compiling_flag", "_is_exporting_flag"):
        monkeypatch.setattr(torch.compiler, flag, True)
    assert_close(gru(x, lengths=[4, 2]), expected)
