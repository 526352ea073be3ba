"""Transformers in 8-bit arithmetic, whose bits are the same in any batch and on any machine.

Rounding to 8 bits magnifies a difference in a float's last bit until it shows in the embedding, and
a row could then be forgotten only on the kind of CPU that learned it. So no library's softmax, GELU
or layer norm is used, since those differ between CPUs and releases. Each step is one correctly
rounded operation, a sum that is exact in any order, or a sum in float64.
"""
