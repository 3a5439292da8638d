"""HTTP: what the router and the workers share, and the workers' routes."""
