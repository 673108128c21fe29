"""The tensors behind a rank's page ids, and the copies between them."""
