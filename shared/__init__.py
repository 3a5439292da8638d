"""What both roles use."""
