"""Products with quantised weights, which stay packed. The dense layers and `../experts.py` share them.

inputs.py   readies a product's inputs: gathers them into the weight's order, and rounds them to FP8
tiles.py    widens one tile of a weight in registers, and multiplies it
widen.py    writes a weight out whole, for a large batch, or some of its rows, for an embedding
linear.py   a dense layer
"""
