"""Every kind of model, and the `Problem` that each makes of its rows.

Start at `model` for the interface, `kinds` for how the user's model gets it, and `problem` for what binding gives.
"""
