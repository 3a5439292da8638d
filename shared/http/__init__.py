"""What the router and the workers do alike as HTTP servers. Loads no torch."""
