"""The model that a folder's settings describe."""

import torch

from seq2seq.models import Model
from seq2seq.models.bidirectional import BidirectionalModel
from seq2seq.models.ensemble import Ensemble
from seq2seq.models.pointer import PointerModel
from seq2seq.models.textbook import EncoderDecoder, Seq2SeqDecoder, Seq2SeqEncoder, TextbookModel
from seq2seq.settings import Settings
from seq2seq.text.codec import Codec


def build_model(settings: Settings, codec: Codec) -> Model:
    settings.check_weights(len(codec.source), len(codec.target))
    members = [_build_member(settings, codec) for _ in range(settings.ensemble)]
    return Ensemble(members) if members[1:] else members[0]


def _build_member(settings: Settings, codec: Codec) -> Model:
    source_size, target_size = len(codec.source), len(codec.target)
    if settings.model == "textbook":
        sizes = settings.embedding, settings.hidden, settings.layers, settings.dropout
        encoder, decoder = Seq2SeqEncoder(source_size, *sizes), Seq2SeqDecoder(target_size, *sizes)
        return TextbookModel(EncoderDecoder(encoder, decoder))
    if settings.pointer:
        return PointerModel(target_size, settings)
    model = BidirectionalModel(source_size, target_size, settings)
    # Attention passes a source embedding on to the tied output layer, so equal ones copy at once.
    with torch.no_grad():
        slots = model.target_embedding[list(codec.target.slots)]
        model.source_embedding[list(codec.source.slots)] = slots
    return model
