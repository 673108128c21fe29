"""The start-up check: this rank's kernels, page copies, collectives and graphs, each against its reference.

A kernel that is wrong on some card would put wrong pages in a store that outlasts it, so a mismatch fails the start.
Every rank runs the same steps, since they hold collectives.
"""
