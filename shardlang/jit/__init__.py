"""`jit`: trace a function, simplify and lower its graph, schedule the program, and run it as straight-line code."""
