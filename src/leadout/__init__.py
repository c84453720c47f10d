"""Leadout makes your own language model faster on your own traffic, without changing its output."""
