"""What the client gets from each real agent when the model misbehaves."""
