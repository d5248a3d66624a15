"""The rules that choose the learning rate. `postbayes.rates` gives the public ones."""
