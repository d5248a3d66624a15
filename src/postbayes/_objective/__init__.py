"""The steps that every posterior of the form prior × exp(−rate × loss) is made of."""
