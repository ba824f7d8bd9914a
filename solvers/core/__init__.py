"""What all solvers share: the driver, the linear model, its backends and the child process."""
