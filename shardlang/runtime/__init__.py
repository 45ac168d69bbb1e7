"""The interpreter of plans, and the transports that carry its messages."""
