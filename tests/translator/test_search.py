import itertools

import numpy as np
import pytest
import torch

from seq2seq.batches import EncodedPairs, Sentences
from seq2seq.models.layers import dropout, linear
from seq2seq.search import Slots, largest, search
from seq2seq.settings import Settings
from seq2seq.text import BOS, EOS, PAD, UNK
from seq2seq.text.codec import Codec
from seq2seq.text.subwords import Subwords
from seq2seq.text.symbols import Symbols
from seq2seq.training.optimiser import Optimiser
from seq2seq.training.step import Step
from seq2seq.translator import Translator

SOURCES = [[4, 5, 6, 4, 4, 5, EOS], [6, EOS], [5, 5, 4, EOS], [4, EOS], [6, 6, 5, 4, EOS]]
BANNED = (UNK, PAD, BOS)
CPU = torch.device("cpu")


@pytest.fixture(
    params=[
        {},
        {"layers": 2},
        {"attention": False},
        {"model": "textbook", "attention": False},
        {
            "pointer": True,
            "tokeniser": "characters",
            "target_tokeniser": "characters",
            "keep_case": True,
        },
    ],
    ids=["attention", "two layers", "no attention", "textbook", "pointer"],
)
def model(request):
    codec = Codec(Symbols("abc"), Symbols("abc"))
    model = Translator(Settings(embedding=8, hidden=10, **request.param), codec, CPU).model
    for weight in model.parameters():
        weight.data.normal_(std=0.6)  # so that what is said depends on what was read
    return model.eval().requires_grad_(False)


def find_all(model, sources, beams, limit=8, **options):
    source, lengths = Sentences(sources).padded(np.arange(len(sources)))
    return search(model, source, lengths, torch.full_like(lengths, limit), BANNED, beams, **options)


def find(*arguments, **options):
    return [found[0].tokens for found in find_all(*arguments, **options)]


def teacher_forced_loss(model, sources, targets):
    pairs = EncodedPairs(Sentences(sources), Sentences(targets))
    return model(pairs.batch(np.arange(len(sources)), CPU)).item()


def stepwise(model, source, prefix):
    """The logits after <bos> and after each token of `prefix`."""
    state, memory = model.encode(torch.tensor([source]), torch.tensor([len(source)]))
    rows = []
    for token in [BOS, *prefix]:
        logits, state = model.advance(torch.tensor([[token]]), state, memory)
        rows.append(logits[0, 0])
    return torch.stack(rows)


def test_step_by_step_equals_teacher_forcing(model):
    targets = SOURCES[::-1]
    expected = sum(
        torch.nn.functional.cross_entropy(
            stepwise(model, source, target[:-1]), torch.tensor(target), reduction="sum"
        ).item()
        for source, target in zip(SOURCES, targets, strict=True)
    )
    assert teacher_forced_loss(model, SOURCES, targets) == pytest.approx(expected, rel=1e-5)


def test_an_ensemble_averages_its_members():
    settings = Settings(embedding=8, hidden=10, layers=2, ensemble=3)
    translator = Translator(settings, Codec(Symbols("abc"), Symbols("abc")), CPU)
    model = translator.model.eval().requires_grad_(False)
    each = torch.stack([stepwise(one, SOURCES[0], [5, 6]).softmax(1) for one in model.members])
    assert each.std(0).mean() > 0.01
    torch.testing.assert_close(stepwise(model, SOURCES[0], [5, 6]).softmax(1), each.mean(0))
    losses = [teacher_forced_loss(one, SOURCES, SOURCES) for one in (model, *model.members)]
    assert losses[0] == pytest.approx(np.mean(losses[1:]))
    assert find(model, SOURCES, 3) == [find(model, [source], 3)[0] for source in SOURCES]
    assert translator.align("a b").weights.sum(1) == pytest.approx(1, abs=1e-5)


def test_a_step_in_mixed_precision_is_close(model):
    batch = EncodedPairs(Sentences(SOURCES), Sentences(SOURCES)).batch(np.arange(5), CPU)
    exact = model(batch).item()
    step = Step(model.requires_grad_(), Optimiser(model, divisor=1), mixed_precision=True)
    step(batch)
    assert step.totals[0].item() == pytest.approx(exact, rel=0.03)
    assert 0 < step.optimiser.moments.norm() < 1


def test_one_beam_is_greedy(model):
    for source, found in zip(SOURCES, find(model, SOURCES, 1), strict=True):
        greedy = []
        while len(greedy) < 8 and EOS not in greedy:
            greedy.append(EOS + int(stepwise(model, source, greedy)[-1, EOS:].argmax()))
        assert found == [token for token in greedy if token != EOS]


@pytest.mark.parametrize("beams", [1, 3, 20])
def test_batch_mates_and_checking_seldom_change_nothing(model, beams, monkeypatch):
    alone = [find(model, [source], beams, limit=11)[0] for source in SOURCES]
    assert find(model, SOURCES, beams, limit=11) == alone
    monkeypatch.setattr("seq2seq.search._steps_between_checks", lambda _: 8)
    assert find(model, SOURCES, beams, limit=11) == alone


def test_a_wide_beam_finds_the_likeliest_sentences_in_order(model):
    def score(source, tokens):
        logits = stepwise(model, source, tokens[:-1]).index_fill(1, torch.tensor(BANNED), -1e9)
        return logits.log_softmax(1)[range(len(tokens)), tokens].sum()

    words = [list(row) for n in range(4) for row in itertools.product([4, 5, 6], repeat=n)]
    results = find_all(model, SOURCES, 40, 3, length_penalty=0, count=4)
    for source, found in zip(SOURCES, results, strict=True):
        best = sorted(((score(source, [*row, EOS][:3]).item(), row) for row in words), reverse=True)
        assert [(one.tokens, one.cut) for one in found] == [(r, len(r) == 3) for _, r in best[:4]]
        assert [one.score for one in found] == pytest.approx([s for s, _ in best[:4]], abs=1e-4)


def test_a_slot_comes_no_more_often_than_it_is_owed(model):
    slots = Slots(torch.tensor([4, 5]), torch.tensor([[0, 2]] * len(SOURCES)))
    for found in find_all(model, SOURCES, 5, slots=slots, count=5):
        assert all(4 not in one.tokens and one.tokens.count(5) <= 2 for one in found)


def test_patience_finds_nothing_worse(model):
    hasty, patient = (find_all(model, SOURCES, 4, 20, patience=steps) for steps in (0, 3))
    assert all(a[0].score <= b[0].score for a, b in zip(hasty, patient, strict=True))


@pytest.mark.parametrize("size", [10, 1280, 4099])
def test_the_search_by_blocks_equals_topk(size):
    x = torch.randn(7, 3, size)
    x[0, 0, -3:], x[1, 1, :5] = torch.tensor([7.0, 8, 9]), torch.arange(10.0, 15)
    values, places = largest(x, 5)
    assert torch.equal(places.sort().values, x.topk(5).indices.sort().values)
    assert torch.equal(values, x.gather(2, places))


def test_the_length_penalty_favours_longer_output(model):
    short, long = (find(model, SOURCES, 8, length_penalty=penalty) for penalty in (0, 3))
    assert all(len(a) <= len(b) for a, b in zip(short, long, strict=True))


@pytest.mark.parametrize("probability", [0.02, 0.3, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(probability):
    dropped = dropout(torch.ones(100_001, 4), probability)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([probability] * 4, abs=0.006)
    assert dropped.max() == pytest.approx(1 / (1 - probability))


def test_token_dropout_hides_whole_tokens_in_training_only():
    settings = Settings(embedding=8, hidden=10, dropout=0.0, token_dropout=0.25)
    model = Translator(settings, Codec(Symbols("abc"), Symbols("abc")), CPU).model
    for training, share in ((True, 0.25), (False, 0)):
        zeros = model.train(training)._embed(torch.full((200, 200), 4), model.source_embedding) == 0
        assert torch.equal(zeros.any(2), zeros.all(2))
        assert zeros.float().mean() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("bias", [True, False])
def test_a_large_dense_layer_equals_stock(bias):
    inputs = [torch.randn(33, 20, 300).transpose(0, 1), torch.randn(301, 300), torch.randn(301)]
    inputs = [tensor.requires_grad_() for tensor in inputs[: 2 + bias]]
    incoming = torch.randn(301, 33, 20).permute(2, 1, 0)
    results = []
    for layer in (linear, torch.nn.functional.linear):
        output = layer(*[*inputs, None][:3])
        results.append([output, *torch.autograd.grad(output, inputs, incoming)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def test_a_large_dense_layer_runs_under_autocast():
    with torch.autocast("cpu"):
        assert linear(torch.ones(700, 300), torch.ones(300, 300), None).dtype == torch.bfloat16


def test_an_epoch_holds_each_pair_once_in_batches_of_like_length():
    generator = np.random.default_rng(0)
    side = Sentences([EOS] * n for n in [*generator.integers(1, 40, 2000), 2000, 2000])
    groups = EncodedPairs(side, side).shuffled(8, generator)
    assert sorted(np.concatenate(groups)) == list(range(2002))
    padded = [len(rows) * side.lengths[rows].max() for rows in groups]
    assert max(padded) == 2000
    assert sum(padded) < 1.05 * side.lengths.sum()


def test_subwords_give_back_cased_text_in_any_script():
    text = ["Hello, World!", "你好，世界。", "½ ﬁn $x$ <eos> <pad>"]
    subwords = Subwords.from_bytes(Subwords.learn(text, 5, fold=False).to_bytes(), fold=False)
    text.append("World 世界 Hold")
    for sentence, tokens in zip(text, subwords.encode(text), strict=True):
        assert min(tokens[:-1]) > EOS
        assert subwords.decode(tokens) == sentence
