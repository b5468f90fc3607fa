"""The Metropolis kernel of `methods.mcmc`, for the CPU and the GPU."""
