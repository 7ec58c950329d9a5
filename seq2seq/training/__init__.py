"""One training step and one loop, and the run that `seq2seq train` builds around them."""
