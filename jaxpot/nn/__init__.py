"""Layers for neural networks."""

from jaxpot.nn.chains.chain import Chain
from jaxpot.nn.crf import CRF
from jaxpot.nn.dot_product import attention
from jaxpot.nn.flax_adapter import flax_attention
from jaxpot.nn.linear import linear_loss
from jaxpot.nn.multihead import MultiheadAttention

__all__ = ["CRF", "Chain", "MultiheadAttention", "attention", "flax_attention", "linear_loss"]
