"""History, DSpark and their mixture."""
