"""The durable event queue of `chipnode alerts`."""
