"""Speculative decoding, on the scheduler's side. Pure.

speculator.py    adds drafts to decode steps
costs.py         what a drafted token costs, and so how many to draft
acceptance.py    how often a drafted token is right
ngram.py         drafts from the request's own tokens
draft_model.py   drafts from a small model, which the ranks run
draft_pool.py    what that model has computed of each request
"""
