import copy
import math
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import seq2seq
from seq2seq import (
    EncoderDecoder,
    InputError,
    MaskedSoftmaxCELoss,
    Seq2SeqDecoder,
    Seq2SeqEncoder,
    bleu,
    load_data_nmt,
    predict_seq2seq,
    train_seq2seq,
)
from seq2seq.models import decoder_input
from seq2seq.models.textbook import TextbookModel
from seq2seq.training.optimiser import Optimiser
from seq2seq.training.step import GraphedStep, Step
from tests import card

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def network(source, target, dropout=0.0, decoder=Seq2SeqDecoder):
    sizes = 32, 32, 2, dropout
    return EncoderDecoder(Seq2SeqEncoder(len(source), *sizes), decoder(len(target), *sizes))


def row_losses(net, batch, bos):
    X, X_valid_len, Y, Y_valid_len = batch
    return MaskedSoftmaxCELoss()(net(X, decoder_input(Y, bos), X_valid_len)[0], Y, Y_valid_len)


class ReadersDecoder(Seq2SeqDecoder):
    def forward(self, X, state):
        self.attention_weights = [torch.ones(1, 1, 19)]
        return super().forward(X, state)


def test_every_public_name_loads():
    assert all(getattr(seq2seq, name).__name__ == name for name in seq2seq.__all__)


def test_the_books_shapes():
    net, X = network(range(10), range(12)), torch.zeros(4, 7, dtype=torch.long)
    output, state = net.encoder(X)
    assert (output.shape, state.shape) == ((7, 4, 32), (2, 4, 32))
    logits, after = net.decoder(X, net.decoder.init_state((output, state)))
    assert (logits.shape, after.shape) == ((4, 7, 12), (2, 4, 32))


def test_the_books_helpers():
    X = torch.tensor([[1, 2, 3], [4, 5, 6]])
    assert seq2seq.sequence_mask(X, torch.tensor([1, 2])).tolist() == [[1, 0, 0], [4, 5, 0]]
    cube = seq2seq.sequence_mask(torch.ones(2, 3, 4), torch.tensor([1, 2]), value=-1)
    assert cube.sum(2).tolist() == [[4, -4, -4], [4, 4, -4]]

    layer = nn.Linear(1, 1)
    layer.weight.grad, layer.bias.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
    seq2seq.grad_clipping(layer, 1)
    assert [layer.weight.grad.item(), layer.bias.grad.item()] == pytest.approx([0.6, 0.8])
    assert seq2seq.try_gpu(99) == torch.device("cpu")

    vocab = seq2seq.Vocab([["a", "b"], ["b", "c", "c", "c"]], min_freq=2, reserved_tokens=["<pad>"])
    assert vocab.idx_to_token == ["<unk>", "<pad>", "c", "b"]
    assert (vocab[["b", "a"]], vocab.token_freqs[0]) == ([3, vocab.unk], ("c", 3))
    assert len(seq2seq.Vocab(list("abca"))) == 4


class AttendingDecoder(seq2seq.Decoder):
    """Shaped like the attention chapter's: stock layers, a state of three parts, kept weights."""

    def __init__(self, size, embedding, hidden, layers, _):
        super().__init__()
        self.embedding, self.dense = nn.Embedding(size, embedding), nn.Linear(hidden, size)
        self.rnn = nn.GRU(embedding + hidden, hidden, layers)

    def init_state(self, enc_outputs, valid_len):
        return enc_outputs[0].transpose(0, 1), enc_outputs[1], valid_len

    def forward(self, X, state):
        keys, hidden, valid_len = state
        self.attention_weights, outputs = [], []
        for x in self.embedding(X.t()):
            scores = seq2seq.sequence_mask((keys * hidden[-1, :, None]).sum(2), valid_len, -1e6)
            self.attention_weights.append(scores.softmax(1)[:, None])
            context = (self.attention_weights[-1] @ keys)[:, 0]
            output, hidden = self.rnn(torch.cat((x, context), 1)[None], hidden)
            outputs.append(output)
        return self.dense(torch.cat(outputs)).transpose(0, 1), (keys, hidden, valid_len)


def test_the_attention_chapters_heat_map():
    data, source, target = load_data_nmt(64, 10, 100)
    net = network(source, target, decoder=AttendingDecoder)
    train_seq2seq(net, data, 0.005, 2, target, "cpu", progress=False)
    _, steps = predict_seq2seq(net, "i'm home .", source, target, 10, "cpu", True)
    heat_map = torch.cat([step[0][0][0] for step in steps]).reshape(-1, 10)
    assert heat_map[:, :4].sum(1).tolist() == pytest.approx([1] * len(steps))


def test_a_small_model_trains_on_one_thread_and_gives_the_others_back():
    data, source, target = load_data_nmt(64, 10, 64)
    net, seen = network(source, target), set()
    net.encoder.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    torch.set_num_threads(2)
    train_seq2seq(net, data, 0.005, 1, target, "cpu", progress=False)
    assert (seen, torch.get_num_threads()) == ({1}, 2)


def test_the_masked_loss_of_the_book():
    labels, lengths = torch.ones(3, 4, dtype=torch.long), torch.tensor([4, 2, 0])
    losses = MaskedSoftmaxCELoss()(torch.ones(3, 4, 10), labels, lengths)
    assert losses.tolist() == pytest.approx([math.log(10), math.log(10) / 2, 0])


@pytest.mark.parametrize(
    ("prediction", "label", "k", "score"),
    [
        ("il est bon ?", "il est calme .", 2, 0.537),
        ("je suis chez moi debout .", "je suis chez moi .", 2, 0.803),
        ("a a a a", "a b", 1, 0.5),
        ("va", "va !", 4, math.exp(-1)),
        ("", "va !", 2, 0),
    ],
)
def test_bleu(prediction, label, k, score):
    assert bleu(prediction, label, k) == pytest.approx(score, abs=5e-4)


def test_loading_keeps_eos_and_reports_cuts(tmp_path, capsys):
    path = tmp_path / "pairs.txt"
    path.write_text("Go, go!\tVa\u202f!\tcredit\nGo <eos>\tVa vite !\tcredit\n", encoding="utf-8")
    data, source, target = load_data_nmt(8, 4, path=path)
    X, X_valid_len, Y, Y_valid_len = data.corpus
    assert source.to_tokens(X) == [
        ["go", "<unk>", "go", "<eos>"],
        ["go", "<unk>", "<eos>", "<pad>"],
    ]
    assert target.to_tokens(Y[0]) == ["va", "!", "<eos>", "<pad>"]
    assert (X_valid_len.tolist(), Y_valid_len.tolist(), data.truncated) == ([4, 3], [3, 4], 1)
    assert "cut 1 of 2 pairs" in capsys.readouterr().err


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load_data_nmt(8, 4, path=tmp_path / "absent")
    with pytest.raises(InputError, match="num_steps"):
        load_data_nmt(8, 0)


@pytest.mark.parametrize("decoder", [Seq2SeqDecoder, ReadersDecoder])
@pytest.mark.parametrize("flat", [True, False])
def test_training_equals_the_books_loop(decoder, flat, monkeypatch):
    monkeypatch.setattr("seq2seq.training.optimiser._SMALL_MODEL", math.inf if flat else 0)
    data, source, target = load_data_nmt(64, 10, 150)
    net = network(source, target, decoder=decoder)
    net.encoder.rnn.bias_hh_l0.requires_grad_(False)
    plain = copy.deepcopy(net)
    torch.manual_seed(1)
    history = train_seq2seq(net, data, 0.005, 2, target, "cpu", progress=False)

    torch.manual_seed(1)
    optimiser = torch.optim.Adam(plain.parameters(), 0.005)
    for result in history:
        total = 0.0
        for batch in data:
            optimiser.zero_grad()
            loss = row_losses(plain, batch, target["<bos>"]).sum()
            loss.backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 1)
            optimiser.step()
            total += 10 * loss.item()
        assert result.tokens == data.corpus.target_lengths.sum()
        assert result.loss == pytest.approx(total / result.tokens, rel=1e-5)
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


def test_training_again_goes_on_and_takes_any_batches():
    data, source, target = load_data_nmt(64, 10)
    net = network(source, target)
    first = train_seq2seq(net, data, 0.005, 5, target, "cpu")
    again = train_seq2seq(net, [list(batch) for batch in data], 0.005, 1, target, "cpu")
    assert again[0].loss < first[-2].loss < first[0].loss


def test_a_nan_loss_stops_training():
    data, source, target = load_data_nmt(64, 10)
    net = network(source, target)
    nn.init.constant_(net.decoder.dense.bias, math.nan)
    with pytest.raises(FloatingPointError, match="epoch 1"):
        train_seq2seq(net, data, 0.005, 5, target, "cpu")


def test_prediction_reads_all_of_the_source_and_emits_no_markers():
    _, source, target = load_data_nmt(64, 10)
    net = network(source, target, decoder=ReadersDecoder)
    net.decoder.dense.bias.data[target[["<pad>", "<bos>", "va"]]] = torch.tensor([99.0, 99, 50])
    read = []
    net.encoder.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0]))
    with pytest.warns(UserWarning, match="first 3 of the source's 19"):
        text, attention = predict_seq2seq(net, "Go. " * 9, source, target, 3, "cpu", True)
    assert attention[0][0].shape == (1, 1, 3)
    assert source.to_tokens(read[0]) == ["go", "."] * 9 + ["<eos>"]
    assert (text, len(attention)) == ("va va va", 3)


@pytest.mark.parametrize("device", DEVICES)
def test_the_recipe_on_tatoeba(real_data, device):
    data, source, target = load_data_nmt(64, 10, path=real_data / "tatoeba/fra.txt")
    net = network(source, target, dropout=0.1)
    train_seq2seq(net, data, 0.005, 300, target, device, progress=False)
    if device == "cuda" and card.SIMULATED:
        pytest.xfail("search needs the card's numbers to find its way")
    sentences = ["Go.", "i lost .", "I'm home."]
    translations = [predict_seq2seq(net, text, source, target, 10, device)[0] for text in sentences]
    assert translations == ["va !", "j'ai perdu .", "je suis chez moi ."]
    total = 10 * row_losses(net.cpu().eval(), data.corpus, target["<bos>"]).sum()
    assert total / data.corpus.target_lengths.sum() <= 0.21


@pytest.fixture
def graphs_on_cpu(monkeypatch):
    """Like CUDA's, this graph changes nothing at capture and replays on the captured tensors."""
    run, capturing = Step.__call__, []

    @contextmanager
    def capture(graph, stream):
        capturing.append(graph)
        yield
        capturing.pop()

    def run_or_record(step, batch):
        if capturing:
            capturing[0].replay = lambda: run(step, batch)
        else:
            run(step, batch)

    monkeypatch.setattr(Step, "__call__", run_or_record)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    for name in ("Stream", "current_stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: mock.Mock())
    for name in ("stream", "device"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)


def train_by(kind, device, dropout, rate):
    """The loss after each of six epochs, of two full batches and a short one."""
    torch.manual_seed(0)
    data, source, target = load_data_nmt(64, 10, 150)
    model = TextbookModel(network(source, target, dropout)).to(device)
    step = kind(model, Optimiser(model, divisor=10))
    batches, losses = list(data.for_training(device)), []
    for epoch in range(6):
        step.optimiser.set_rate(rate * (epoch + 1))
        for batch in batches:
            step(batch)
        losses.append(step.totals[0].item())
        step.totals.zero_()
    return losses


@pytest.mark.parametrize("device", DEVICES)
def test_replayed_steps_equal_direct_ones(device, request):
    expected = train_by(Step, device, 0.0, 0.001)
    if device == "cpu":
        request.getfixturevalue("graphs_on_cpu")
    assert train_by(GraphedStep, device, 0.0, 0.001) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_replays_train_the_callers_network(device, request, monkeypatch):
    if device == "cpu":
        request.getfixturevalue("graphs_on_cpu")
        monkeypatch.setattr("seq2seq.textbook.training._capturable", lambda *_: True)
        monkeypatch.setattr("seq2seq.training.optimiser._SMALL_MODEL", 0)  # as on a GPU
    data, source, target = load_data_nmt(64, 10, 150)
    net, corpus = network(source, target).to(device), data.for_training(device).corpus
    before = row_losses(net, corpus, target["<bos>"]).sum()  # and its graph stays alive
    train_seq2seq(net, data, 0.01, 20, target, device, progress=False)
    assert row_losses(net, corpus, target["<bos>"]).sum() < 0.7 * before


@needs_gpu
def test_each_replay_has_fresh_dropout():
    assert len(set(train_by(GraphedStep, "cuda", 0.5, rate=0.0))) == 6
