"""The MoE core: routing, token exchange and expert arithmetic."""
