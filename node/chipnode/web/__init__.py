"""The console and the review page, with their shared HTTP server and the styles and scripts in `static/`."""
