"""Paged attention and the KV write.

`plan.py` cuts a step into items on the host, `tiles.py` computes them on the device, and `paged.py` joins the two.
`tilings.py` sizes the tiles for the card, and `latent.py` adds MLA's expanded form.
"""
