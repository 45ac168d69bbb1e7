"""The pure engine: from an op's rule to the layouts that it can run in, and the one to take. It knows no op."""
