"""`make sweep`: the cost of every feature through each interface, at a typical input size and at a larger one."""
