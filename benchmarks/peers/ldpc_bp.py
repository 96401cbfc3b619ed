"""The product-sum decoder of the `ldpc` package."""

import numpy as np
import scipy.sparse
from ldpc import BpDecoder


def marginals_function(groups, bits, sweeps):
    """A map from each word's syndrome and chances of error to P(error) after `sweeps`."""
    columns = np.concatenate([group.ravel() for group in groups])
    degrees = np.concatenate([np.full(len(group), group.shape[1]) for group in groups])
    rows = np.repeat(np.arange(len(degrees)), degrees)
    checks = scipy.sparse.csr_matrix(
        (np.ones(len(rows), np.uint8), (rows, columns)), (len(degrees), bits)
    )
    decoder = BpDecoder(
        checks, error_rate=0.1, max_iter=sweeps, bp_method="product_sum", schedule="parallel"
    )

    def of_word(syndrome, chances):
        decoder.update_channel_probs(chances)
        decoder.decode(syndrome)
        assert decoder.iter == sweeps, "it stopped early, and so did less work"
        return 1 / (1 + np.exp(decoder.log_prob_ratios))

    return lambda syndromes, chances: np.stack(list(map(of_word, syndromes, chances)))
