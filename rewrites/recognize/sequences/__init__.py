"""Removing sequences. The name of each of these rules starts with "sequence-".

A sequence with a known number of pieces first becomes a SequenceConstruct, which its readers then
see through. When the number varies, each reader computes its own piece from the sequence's source.
"""
