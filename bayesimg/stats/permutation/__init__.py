"""Permutation inference on any domain.

`schemes` rearranges rows, `linear` or `weighted` computes a test statistic for each rearrangement,
`spatial` scores its maps, and `inference` compares their maxima with the observed scores.
"""
