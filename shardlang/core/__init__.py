"""The language: meshes, specs and layouts. Pure values, with no data and no process group."""
