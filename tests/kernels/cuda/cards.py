"""Cards that the tests plan and compile for, besides the A100."""

from spillover.kernels.cuda.card import KIB, Card

L40S = Card(89, 142, 99 * KIB)
H100 = Card(90, 132, 227 * KIB)
