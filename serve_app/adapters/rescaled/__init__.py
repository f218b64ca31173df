"""Adapters on a base that AWQ or SmoothQuant has rescaled.

Those divide a norm's weight, or a layer's outputs, by scales that the next layers take on. The base
then computes the same, in other coordinates. An adapter of the original must follow it there.
"""
