"""The whole loop as one call: capture, assemble, train, measure and report."""
