"""Metrics and calibration, on NumPy alone."""
