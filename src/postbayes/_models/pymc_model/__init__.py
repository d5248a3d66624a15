"""PyMC models. The modules here import PyMC, so `kinds.PyMCModel` imports them only when it meets one."""
