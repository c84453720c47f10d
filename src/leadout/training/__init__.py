"""Fitting drafters to captured traffic."""
