"""The plain data that the front doors, the router and the workers exchange. Loads no torch."""
