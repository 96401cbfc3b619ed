"""Layers for neural networks."""

from jaxpot.nn.chains.chain import Chain
from jaxpot.nn.crf import CRF
from jaxpot.nn.dot_product import attention
from jaxpot.nn.linear import linear_loss

__all__ = ["CRF", "Chain", "attention", "linear_loss"]
