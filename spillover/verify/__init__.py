"""`spillover verify`: proves on a running server that every tier gives the same answer."""
