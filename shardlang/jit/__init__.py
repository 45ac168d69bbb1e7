"""`jit`: trace a function, simplify and lower it, schedule the program, and run that as straight-line code."""
