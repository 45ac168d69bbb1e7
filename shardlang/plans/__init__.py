"""Plans: the steps that take a tensor from one layout to another, and what they cost. Pure."""
