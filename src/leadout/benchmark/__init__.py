"""Interleaved speed measurements, against plain decoding and against llama.cpp."""
