"""Timings beside other libraries, and the calibration of error bars."""
