"""The quantile martingale posterior of Fong and Yiu, which updates the quantile function itself."""
