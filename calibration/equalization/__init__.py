"""A scale and a shift for each channel, so that one int8 range suits them all."""
