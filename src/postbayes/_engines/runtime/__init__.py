"""How work runs: in scoped float64, compiled once, on every core, with progress and a record of the choices made."""
