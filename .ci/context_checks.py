"""What each real agent's model sees, beside what the client sent."""
