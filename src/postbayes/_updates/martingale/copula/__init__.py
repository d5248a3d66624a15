"""The Gaussian-copula predictives of Fong, Holmes and Walker (2023), on standardised columns."""
