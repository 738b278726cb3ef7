"""Faults that imitate public bug reports, each under the trigger that its report gives.

The reports were chosen by symptom and are model-labelled. Where one leaves a size or the mechanism open, the
docstring has a line that starts with "Guess". A hang is planted as the error of the watchdog that would end it.

Five public bugs show only where a kernel writes or reads gigabytes: contiguous rows past 2^31 elements in both norms,
2^31 bytes in one head's keys and values, and two buffers of `experts`. They are marked `depth="full"`.
`selftest --depth full` tries them on the cases of that depth, which needs 17 GiB free.
"""
