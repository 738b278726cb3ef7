"""Faults that imitate public bug reports, each under the trigger that its report gives.

The reports were chosen by symptom and are model-labelled. Where one leaves a size or the mechanism open, the
docstring has a line that starts with "Guess". A hang is planted as the error of the watchdog that would end it.
"""
