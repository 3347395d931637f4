"""The axis tracker, which traces each axis of each array back to where it came from."""
