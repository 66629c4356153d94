"""The networks, as Linen modules. Every layer computes in the dtype of its input."""
