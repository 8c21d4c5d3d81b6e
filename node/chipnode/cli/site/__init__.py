"""Conversion of a site file to the plan that `chipnode run` executes."""
