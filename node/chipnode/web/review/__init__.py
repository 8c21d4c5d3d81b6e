"""`chipnode review`: a local page for labelling the objects in a recording, with one card per object."""
