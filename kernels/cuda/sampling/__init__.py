"""The sampler and log-probabilities, each in two launches and with no sort.

The first launch spreads over the card, reads every logit once, and summarises each *block* of them. The second runs a
program for each row, which finds from the summaries the few blocks that matter, and reads only those again. Neither
depends on the other rows, so a row's result is the same in any batch.
"""
