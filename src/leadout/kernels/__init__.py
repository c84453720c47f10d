"""The typed face of the C++ extension."""
