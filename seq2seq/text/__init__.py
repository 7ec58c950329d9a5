"""From files to sentence pairs, and from sentences to token numbers. Nothing here needs torch."""

from seq2seq.messages import InputError

# Token numbers that every tokeniser reserves, in the textbook's order.
UNK, PAD, BOS, EOS = range(4)
RESERVED = ("<unk>", "<pad>", "<bos>", "<eos>")

MAX_CHARACTERS = 2000
"""The longest sentence that is trained on or translated."""


def check_length(sentence: str, where: str) -> None:
    if len(sentence) > MAX_CHARACTERS:
        raise InputError(
            f"{where} has {len(sentence):,} characters and the limit is {MAX_CHARACTERS:,}: "
            "put each sentence on a line of its own"
        )
