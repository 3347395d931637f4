"""The axis tracker: which axis of which input each axis of the program is."""
