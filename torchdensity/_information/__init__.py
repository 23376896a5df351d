"""Entropy, divergence and mutual information from samples.

Each default estimate is a Gaussian formula on columns that were made nearly normal, plus whatever
nearest neighbours add to it. The neighbours' own bias is measured on a twin sample whose answer is
known. No step reads a value on the host, except on the CPU to skip work that would change nothing.
"""
