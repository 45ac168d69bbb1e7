"""Rules: which layouts each op can run in, and which of them to take. Pure."""
