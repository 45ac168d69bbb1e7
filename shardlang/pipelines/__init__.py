"""Pipeline parallelism: stages on the slices of a mesh, and the schedules that run them."""
