"""The sequence-to-sequence chapter of Dive into Deep Learning. Draws loss.png with matplotlib."""

import copy
import statistics

from matplotlib.figure import Figure

import fastgru
import seq2seq

data, source, target = seq2seq.load_data_nmt(batch_size=64, num_steps=10)
net = seq2seq.EncoderDecoder(
    seq2seq.Seq2SeqEncoder(len(source), 32, 32, 2, dropout=0.1),
    seq2seq.Seq2SeqDecoder(len(target), 32, 32, 2, dropout=0.1),
)
with fastgru.backend("torch"):
    on_stock = seq2seq.train_seq2seq(copy.deepcopy(net), data, 0.005, 10, target, "cpu")
history = seq2seq.train_seq2seq(net, data, 0.005, 300, target, "cpu")

for english, french in [("go .", "va !"), ("i'm home .", "je suis chez moi .")]:
    translation, _ = seq2seq.predict_seq2seq(net, english, source, target, 10, "cpu")
    print(f"{english} => {translation}, bleu {seq2seq.bleu(translation, french, k=2):.3f}")

figure = Figure(figsize=(5, 3), layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "epoch", "ylabel": "nats a token"})
axes.plot([result.epoch for result in history], [result.loss for result in history])
figure.savefig("loss.png")

before, after = (statistics.median(result.seconds for result in run) for run in (on_stock, history))
print(f"speed-up over the same loop on nn.GRU and stock's loss: {before / after:.1f}x")
