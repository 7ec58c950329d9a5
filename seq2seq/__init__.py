"""A GRU translator on fastgru: the textbook's names, and `Translator` for trained model folders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seq2seq.messages import InputError as InputError
    from seq2seq.models.textbook import EncoderDecoder as EncoderDecoder
    from seq2seq.models.textbook import MaskedSoftmaxCELoss as MaskedSoftmaxCELoss
    from seq2seq.models.textbook import Seq2SeqDecoder as Seq2SeqDecoder
    from seq2seq.models.textbook import Seq2SeqEncoder as Seq2SeqEncoder
    from seq2seq.text.words import Vocab as Vocab
    from seq2seq.textbook import bleu as bleu
    from seq2seq.textbook import load_data_nmt as load_data_nmt
    from seq2seq.textbook import predict_seq2seq as predict_seq2seq
    from seq2seq.textbook import train_seq2seq as train_seq2seq
    from seq2seq.translator import Translator as Translator

# Names load on first use, so that `seq2seq --help` and `seq2seq inspect` never import torch.
_MODULE_OF = {
    "EncoderDecoder": "models.textbook",
    "InputError": "messages",
    "MaskedSoftmaxCELoss": "models.textbook",
    "Seq2SeqDecoder": "models.textbook",
    "Seq2SeqEncoder": "models.textbook",
    "Translator": "translator",
    "Vocab": "text.words",
    "bleu": "textbook",
    "load_data_nmt": "textbook",
    "predict_seq2seq": "textbook",
    "train_seq2seq": "textbook",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'seq2seq' has no attribute {name!r}")
    return getattr(import_module(f"seq2seq.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
