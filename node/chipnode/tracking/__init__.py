"""The tracker, which follows boxes from frame to frame; and the fusion and debouncing of each track's label.

No module uses a socket, a thread or a clock: time is a parameter.
"""
