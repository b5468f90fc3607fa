"""xfibres's spellings of the MCMC chain lengths, which `bayesimg-fit` takes too."""

MCMC_FLAGS = {
    "burnin": "--burnin --bi",
    "njumps": "--njumps --nj",
    "sampleevery": "--sampleevery --se",
}
