"""The product of int8 tokens and a quantised weight.

`layout` says where the bytes lie, `tokens` rounds the input, `methods` holds what differs between
instruction sets, and `product` has the loops that they share.
"""
