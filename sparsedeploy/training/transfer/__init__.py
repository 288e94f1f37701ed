"""Calibration transfer: adapting a saved model to another instrument, lot or cohort."""
