"""The start-up check: this rank's kernels, page copies, collectives and graphs, each against its reference.

A kernel that is wrong on some card would put wrong pages in a store that outlives the replica, so a mismatch fails the
start. The checks include collectives, so every rank runs the same ones.
"""
