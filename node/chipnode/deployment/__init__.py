"""Deployment tools: the offline installation kit and the capacity benchmark."""
